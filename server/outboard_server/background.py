"""Threads for the work of one session that may block, so that its command stream never does."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

from outboard_proto.errors import ResourceExhausted

MAX_THREADS = 128
"""For the lanes, and as many again for the tasks that have none."""
MAX_TASKS = 1 << 20

Task = Callable[[], None]


class Background:
    """Tasks in one lane run in order; different lanes run side by side."""

    def __init__(
        self, prepare_thread: Task, when_idle: Task, on_fault: Callable[[Exception], None]
    ) -> None:
        # Apart, or a burst of compiles would hold up the lanes that end turns on the devices.
        self._for_lanes = ThreadPoolExecutor(MAX_THREADS, "outboard-lane", prepare_thread)
        self._for_others = ThreadPoolExecutor(MAX_THREADS, "outboard-task", prepare_thread)
        self._task_count = 0
        self._when_idle = when_idle
        self._on_fault = on_fault
        self._lanes: dict[Hashable, deque[Task]] = {}
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, task: Task, lane: Hashable | None = None) -> None:
        """With no lane, the task gets one of its own."""
        pool, lane = (self._for_others, object()) if lane is None else (self._for_lanes, lane)
        with self._lock:
            if self._closed:
                return
            self._task_count += 1
            if lane in self._lanes:
                self._lanes[lane].append(task)
            else:
                self._lanes[lane] = deque([task])
                pool.submit(self._drain, lane)

    def check_room(self) -> None:
        """For a request that can be refused, before it is submitted."""
        if self._task_count >= MAX_TASKS:
            raise ResourceExhausted(
                f"this session has reached its limit of {MAX_TASKS} fetches, waits and other "
                "requests that await an answer"
            )

    def waiting_in(self, lane: Hashable) -> int:
        return len(self._lanes.get(lane, ()))

    @property
    def is_busy(self) -> bool:
        return bool(self._lanes)

    def close(self) -> None:
        """Drop the tasks that have not begun."""
        with self._lock:
            self._closed = True
            for tasks in self._lanes.values():
                tasks.clear()
            for pool in (self._for_lanes, self._for_others):
                pool.shutdown(wait=False, cancel_futures=True)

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
            self._task_count -= 1
        task()
        return True
