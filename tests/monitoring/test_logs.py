"""Whatever is said, and by whom, the log stays one record to a line or paragraph."""

import json

from servers import OUTBOARD, run_command, run_python

NOISY = r"""
    import logging, sys, threading, warnings
    from outboard_server import logs

    logs.configure({as_json}, "{level}")
    log = logging.getLogger("outboard_server.test")
    log.info("%s", "a\x1b[2J\u202e\n2027-01-01 00:00:00 outboard: b", extra={{"session": 7}})
    log.warning("outboard://my-0wn@host:1 and %s", "5f" * 24)
    logging.getLogger("jax").info("chatter")
    warnings.warn("careful")
    thread = threading.Thread(target=lambda: 1 / 0, name="worker")
    thread.start()
    thread.join()
    raise KeyError("last")
"""


def test_text_stays_text_on_a_terminal():
    lines = run_python(NOISY.format(as_json=False, level="info")).stderr.splitlines()
    assert all(line.isprintable() for line in lines)
    assert [line.partition(" outboard: ")[2] for line in lines if not line.startswith(" ")] == [
        r"a\x1b[2J\u202e",
        "warning: outboard://[secret]@host:1 and [secret]",
        "warning: <string>:10: UserWarning: careful",
        "critical: worker failed",
        "critical: MainThread failed",
    ]
    assert lines[-1] == "    KeyError: 'last'"


def test_json_holds_fields_warnings_and_tracebacks():
    log = run_python(NOISY.format(as_json=True, level="info")).stderr
    named, secret, warning, thread, main = map(json.loads, log.splitlines())
    assert log.isascii()
    assert (named["level"], named["session"], named["message"][:2]) == ("info", 7, "a\x1b")
    assert secret["message"] == "outboard://[secret]@host:1 and [secret]"
    assert "careful" in warning["message"]
    assert thread["traceback"].endswith("ZeroDivisionError: division by zero")
    assert main["traceback"].endswith("KeyError: 'last'")


def test_the_level_hides_what_is_less_grave():
    log = run_python(NOISY.format(as_json=True, level="error")).stderr
    assert [json.loads(line)["level"] for line in log.splitlines()] == ["critical"] * 2


def test_what_native_code_prints_becomes_a_record(watched):
    (record,) = [each for each in watched.records("output") if "driver" in each["message"]]
    assert (record["level"], record["message"][-12:]) == ("warning", "\x1b[31mwarning")


def test_a_failure_to_start_is_json_too(watched, tmp_path):
    for arguments, cause in (
        (("--listen", watched.parsed), "cannot listen on"),  # in the device process
        (("--listen", "nowhere"), "--listen: the address"),
    ):
        command = (*OUTBOARD, "serve", "--state-dir", tmp_path, *arguments)
        result = run_command(*command, OUTBOARD_LOG_FORMAT="JSON")
        record = json.loads(result.stderr)
        assert (result.returncode, record["event"]) == (1, "failed")
        assert cause in record["message"]
