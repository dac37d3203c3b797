"""Turns what the device process prints past the log, as XLA and drivers do, into log records.

The supervisor reads it, and so gets the last words of a process that aborts.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import sys

_log = logging.getLogger(__name__)

MAX_LINE_BYTES = 1 << 16
_PIPE_BYTES = 1 << 20  # no pipe holds more
_ABSL_LEVEL = re.compile(r"([IWEF])\d{4} ")
_LEVELS = {"I": logging.INFO, "W": logging.WARNING, "E": logging.ERROR, "F": logging.CRITICAL}


class StrayOutput:
    """Make it before the fork. The child calls `divert`, and the parent the rest."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._unfinished = b""

    def divert(self) -> None:
        """Only the log keeps the real stderr."""
        real = os.fdopen(os.dup(2), "w")
        for handler in logging.getLogger().handlers:
            if isinstance(handler, logging.StreamHandler):
                handler.setStream(real)
                # The fork server closes every descriptor that it inherits.
                os.register_at_fork(after_in_child=functools.partial(handler.setStream, sys.stderr))
        for descriptor in (1, 2):
            os.dup2(self._writer, descriptor)
        self._close_pipe()

    def fileno(self) -> int:
        return self._reader

    def relay(self) -> None:
        """Never waits for the child."""
        with contextlib.suppress(BlockingIOError):
            self._unfinished += os.read(self._reader, _PIPE_BYTES)
        *lines, self._unfinished = self._unfinished.split(b"\n")
        if len(self._unfinished) > MAX_LINE_BYTES:
            lines.append(self._unfinished)
            self._unfinished = b""
        for line in lines:
            _record(line)

    def close(self) -> None:
        self.relay()
        _record(self._unfinished)
        self._close_pipe()

    def _close_pipe(self) -> None:
        os.close(self._reader)
        os.close(self._writer)


def _record(line: bytes) -> None:
    if text := line.decode(errors="replace").rstrip():
        level = _LEVELS[match[1]] if (match := _ABSL_LEVEL.match(text)) else logging.WARNING
        _log.log(level, "%s", text, extra={"event": "output"})
