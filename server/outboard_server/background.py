"""Threads for the work of one session that may block, so that its command stream never does."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

MAX_THREADS = 128

Task = Callable[[], None]


class Background:
    """Tasks in one lane run in order; different lanes run side by side."""

    def __init__(
        self, prepare_thread: Task, when_idle: Task, on_fault: Callable[[Exception], None]
    ) -> None:
        self._pool = ThreadPoolExecutor(MAX_THREADS, "outboard-background", prepare_thread)
        self._when_idle = when_idle
        self._on_fault = on_fault
        self._lanes: dict[Hashable, deque[Task]] = {}
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, task: Task, lane: Hashable | None = None) -> None:
        """With no lane, the task gets one of its own."""
        lane = object() if lane is None else lane
        with self._lock:
            if lane in self._lanes:
                self._lanes[lane].append(task)
            elif not self._closed:
                self._lanes[lane] = deque([task])
                self._pool.submit(self._drain, lane)

    @property
    def is_busy(self) -> bool:
        return bool(self._lanes)

    def close(self) -> None:
        """Drop the tasks that have not begun."""
        with self._lock:
            self._closed = True
            for tasks in self._lanes.values():
                tasks.clear()
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _drain(self, lane: Hashable) -> None:
        try:
            while self._run_next(lane):
                pass
            self._when_idle()
        except Exception as fault:
            self._on_fault(fault)

    def _run_next(self, lane: Hashable) -> bool:
        with self._lock:
            if not self._lanes[lane]:
                del self._lanes[lane]
                return False
            task = self._lanes[lane].popleft()
        task()
        return True
