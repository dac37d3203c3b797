"""The log's two formats. What a call passes as `extra` becomes fields in JSON."""

from __future__ import annotations

import json
import logging
import re
import sys
import threading
from datetime import UTC, datetime
from typing import Any

_log = logging.getLogger(__name__)

# Nothing logs a token, but a user may paste one into a session's name or an eviction's reason.
_SECRET = re.compile(r"(?<=outboard://)[!-~]{1,256}?(?=@)|(?<![0-9a-f])[0-9a-f]{48}(?![0-9a-f])")
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def configure(as_json: bool, level: str) -> None:
    """Send all that Python has to say to stderr, libraries' warnings and crashes included."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormat() if as_json else TextFormat())
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(handlers=[handler], level=max(number, logging.WARNING), force=True)
    logging.getLogger("outboard_server").setLevel(number)
    logging.captureWarnings(True)
    sys.excepthook = _log_crash
    threading.excepthook = lambda crash: _log_crash(*crash[:3])


def _log_crash(*exception: Any) -> None:
    if exception[0] is not SystemExit:
        thread = threading.current_thread().name
        _log.critical("%s failed", thread, exc_info=exception, extra={"event": "crash"})


class TextFormat(logging.Formatter):
    """Only a record's first line starts at the margin, so no text can pose as a record."""

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        text = f"{time} outboard: {level}{record.getMessage().rstrip()}"
        if record.exc_info:
            text += "\n" + self.formatException(record.exc_info)
        lines = _without_secrets(text).split("\n")
        return "\n    ".join(line if line.isprintable() else repr(line)[1:-1] for line in lines)


class JsonFormat(logging.Formatter):
    """One object on a line, in ASCII."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD},
            "logger": record.name,
            "pid": record.process,
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps({name: _plain(value) for name, value in fields.items()})


def _plain(value: object) -> object:
    return value if isinstance(value, int | float | None) else _without_secrets(str(value))


def _without_secrets(text: str) -> str:
    return _SECRET.sub("[secret]", text)
