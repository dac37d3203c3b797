"""When a connection's reader looks for a message for a moment, before it goes to sleep.

Waking a sleeping core takes longer than the rest of a small round trip. But looking is a waste
where the other end is far or idle, and a harm where other threads want the core or the GIL.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable

SPIN_SECONDS = 150e-6
QUICK_SPINS = 8 / 3
"""A wait that was slept through and took no longer than this many might have been spun through."""
LONGEST_REST = 256
"""In waits. Each spin that finds nothing doubles the rest after it."""

_yield_core = ctypes.CDLL(None).sched_yield  # unlike that of `os`, it lets go of the GIL too


class Spinner:
    """For one thread at a time, which calls `spin` before each wait and `woke` after it."""

    _latest: object = None  # the key of the last one in this process to wake

    def __init__(
        self,
        is_ready: Callable[[], object],
        clock: Callable[[], float] = time.perf_counter,
        seconds: float = SPIN_SECONDS,
    ) -> None:
        self._is_ready, self._clock, self._seconds = is_ready, clock, seconds
        self._key = object()
        self._began = 0.0
        self._was_quick = False
        self._rest = self._rest_left = 0

    def spin(self) -> None:
        self._began = began = self._clock()
        if self._rest_left:
            self._rest_left -= 1
        elif self._was_quick and Spinner._latest is self._key:
            while not self._is_ready():
                _yield_core()
                if self._clock() - began > self._seconds:
                    self._rest = self._rest_left = min(2 * self._rest + 1, LONGEST_REST)
                    return
            self._rest //= 2

    def woke(self) -> None:
        self._was_quick = self._clock() - self._began < QUICK_SPINS * self._seconds
        Spinner._latest = self._key
