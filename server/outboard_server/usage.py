"""How long a session has had work dispatched to a device and not yet finished."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence

from outboard_proto.errors import Error
from outboard_server.background import Background
from outboard_server.tensors import Buffer
from outboard_server.xla.backend import Backend


class DeviceClock:
    """Only the newest output is watched, since a session's executions end in order."""

    def __init__(self, backend: Backend, background: Background) -> None:
        self._backend = backend
        self._background = background
        self._lock = threading.Lock()
        self._past_seconds = 0.0
        self._busy_since: float | None = None
        self._newest: Buffer = None
        self._is_watched = False

    @property
    def seconds(self) -> float:
        with self._lock:
            since = self._busy_since
            return self._past_seconds + (0 if since is None else time.perf_counter() - since)

    def dispatched(self, started: float, outputs: Sequence[Buffer]) -> None:
        with self._lock:
            if self._busy_since is None:
                self._busy_since = started
            if outputs:
                self._newest = outputs[-1]

    def check(self) -> None:
        """Call after a run of dispatches. It stops the clock, or sees to it that it will stop."""
        if self._busy_since is not None and not self._is_watched and self._unfinished() is not None:
            self._background.submit(self._watch, "clock")

    def _unfinished(self) -> Buffer:
        with self._lock:
            self._is_watched = self._newest is not None and not self._backend.is_computed(
                self._newest
            )
            if not self._is_watched and self._busy_since is not None:
                self._past_seconds += time.perf_counter() - self._busy_since
                self._busy_since = self._newest = None
            return self._newest

    def _watch(self) -> None:
        while (buffer := self._unfinished()) is not None:
            with contextlib.suppress(Error):
                self._backend.wait(buffer)
