"""A pytest plugin that writes each outcome down at once, and skips tests that have one."""

import faulthandler
import json
import os
import sys
import threading
from collections.abc import Generator
from pathlib import Path

import pytest

RESTART = 3


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record", type=Path)
    parser.addoption("--hang-seconds", type=float)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(config))


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._path: Path = config.getoption("record")
        self._hang_seconds: float = config.getoption("hang_seconds")
        self._stderr = os.dup(sys.__stderr__.fileno())
        self._outcome = self._reason = ""

    def _write(self, test: str, outcome: str, reason: str = "") -> None:
        with self._path.open("a") as file:
            print(json.dumps({"test": test, "outcome": outcome, "reason": reason}), file=file)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        done = {json.loads(line)["test"] for line in lines}
        items[:] = [item for item in items if item.nodeid not in done]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._write(item.nodeid, "crashed")
        self._outcome, self._reason = "passed", ""
        watchdog = threading.Timer(self._hang_seconds, self._give_up, [item.nodeid])
        watchdog.start()
        try:
            result = yield
        finally:
            watchdog.cancel()
        is_lost = "lost the Outboard server" in self._reason
        self._write(item.nodeid, "killed the server" if is_lost else self._outcome, self._reason)
        if is_lost:
            os._exit(RESTART)
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed and self._outcome != "failed":
            crash = getattr(report.longrepr, "reprcrash", None)
            self._outcome = report.outcome
            self._reason = " ".join(str(crash.message if crash else report.longrepr).split())[:300]

    def _give_up(self, test: str) -> None:
        self._write(test, "hung")
        faulthandler.dump_traceback(self._stderr)
        os._exit(RESTART)
