"""Lends out worker processes, starts more as they are needed, and ends those that are not."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import psutil

from outboard_proto import errors
from outboard_proto.formats.compiling_pb2 import Request, Setup
from outboard_server.compiler import fork_server
from outboard_server.compiler.cancellation import result_unless
from outboard_server.compiler.slots import SlotRequest, Slots
from outboard_server.compiler.worker_handle import CompileWorker
from outboard_server.settings import Settings

KEPT_WARM = 2
IDLE_SECONDS = 30.0


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class WorkerPool:
    """Thread-safe. With no `cpu_devices`, workers can read programs but not build them."""

    def __init__(self, settings: Settings, cpu_devices: int, host_bytes: int) -> None:
        self._memory = settings.compile_memory or host_bytes // 2
        self._seconds = settings.compile_timeout
        self._setup = Setup(
            environment={
                name: os.fsencode(value) for name, value in fork_server.environment().items()
            },
            cpu_devices=cpu_devices,
            ffi=settings.ffi,
        )
        self._slots = Slots(_usable_cores())
        self._lock = threading.Lock()
        self._idle: list[CompileWorker] = []  # the one that was used last comes last
        self._trimmer: threading.Timer | None = None
        self._is_closed = False
        self._fork_server = fork_server.open_fork_server()
        self._starting = threading.Lock()
        self._warming = threading.Thread(target=self._warm, name="outboard-workers", daemon=True)
        self._warming.start()

    @contextlib.contextmanager
    def lend(self, request: SlotRequest, cancelled: Future[Any]) -> Iterator[CompileWorker]:
        """Blocks until the request is granted."""
        with self._lock:
            self._slots.add(request)
        try:
            result_unless(cancelled, request.granted)
            worker = self._take()
            try:
                yield worker
            finally:
                self._give_back(worker)
        finally:
            with self._lock:
                self._slots.remove(request)

    def close(self) -> None:
        """Ends every worker, at work or not."""
        self._warming.join()
        with self._lock:
            self._is_closed = True
            idle, self._idle = self._idle, []
            if self._trimmer is not None:
                self._trimmer.cancel()
        for worker in idle:
            worker.stop()
        self._fork_server.close()

    def _warm(self) -> None:
        with contextlib.suppress(errors.Error):  # the first compile will say why
            self._give_back(self._start())

    def _take(self) -> CompileWorker:
        self._warming.join()
        while True:
            with self._lock:
                worker = self._idle.pop() if self._idle else None
            if worker is None:
                return self._start()
            if worker.begin():
                return worker
            worker.stop()

    def _start(self) -> CompileWorker:
        try:
            with self._starting:
                if self._is_closed:
                    raise errors.Unavailable("the server is stopping")
                try:
                    worker = CompileWorker(self._fork_server, self._memory, self._seconds)
                except ConnectionError:
                    self._fork_server.close()
                    self._fork_server = fork_server.open_fork_server()
                    worker = CompileWorker(self._fork_server, self._memory, self._seconds)
        except (OSError, psutil.Error) as error:
            raise errors.Unavailable(f"cannot start a process to compile in: {error}") from None
        worker.tell(Request(setup=self._setup))
        return worker

    def _give_back(self, worker: CompileWorker) -> None:
        is_reusable = worker.finish()
        with self._lock:
            if is_reusable and not self._is_closed:
                worker.idle_since = time.monotonic()
                self._idle.append(worker)
                self._plan_trim()
                return
        worker.stop()

    def _plan_trim(self) -> None:
        if self._trimmer is None and len(self._idle) > KEPT_WARM:
            wait = self._idle[0].idle_since + IDLE_SECONDS - time.monotonic()
            self._trimmer = threading.Timer(wait, self._trim)
            self._trimmer.daemon = True
            self._trimmer.start()

    def _trim(self) -> None:
        with self._lock:
            oldest = time.monotonic() - IDLE_SECONDS
            extra = [worker for worker in self._idle[:-KEPT_WARM] if worker.idle_since <= oldest]
            del self._idle[: len(extra)]
            self._trimmer = None
            self._plan_trim()
        for worker in extra:
            worker.stop()
