"""The executables in memory: all that are in use, and small ones that were used lately."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any

import cachetools

from outboard_server.xla.executables import Executable

IDLE_BYTES = 128 << 20
"""What executables that no session holds may take, loaded."""
SMALL_PROGRAM_BYTES = 256 << 10
"""A larger one leaves with its last session, and comes back from the disk."""
_MAX_NAMES = 16


class ExecutableCache:
    """Thread-safe. An executable has several names, each with a note of its caller's.

    A name may hold a whole graph, so it is forgotten with its executable.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # finalizers take it at any moment
        self._entries: dict[Hashable, tuple[weakref.ref[Executable], Any]] = {}
        self._names: dict[weakref.ref[Executable], deque[Hashable]] = {}
        self._recent = cachetools.LRUCache[Executable, Executable](
            IDLE_BYTES, lambda executable: min(executable.host_bytes, IDLE_BYTES)
        )

    def get(self, name: Hashable) -> tuple[Executable, Any] | None:
        with self._lock:
            entry = self._entries.get(name)
            if entry is None or (executable := entry[0]()) is None:
                return None
            self._touch(executable)
            return executable, entry[1]

    def put(self, name: Hashable, executable: Executable, note: Any) -> None:
        with self._lock:
            reference = weakref.ref(executable, self._forget)
            names = self._names.setdefault(reference, deque())
            if len(names) >= _MAX_NAMES:
                self._entries.pop(names.pop(), None)  # the first names serve the most callers
            names.append(name)
            self._entries[name] = weakref.ref(executable), note
            self._touch(executable)

    def _touch(self, executable: Executable) -> None:
        if self._recent.get(executable) is None and executable.size <= SMALL_PROGRAM_BYTES:
            self._recent[executable] = executable

    def _forget(self, reference: weakref.ref[Executable]) -> None:
        with self._lock:
            for name in self._names.pop(reference, ()):
                if name in self._entries and self._entries[name][0]() is None:
                    del self._entries[name]
