"""Keeps a GPU's autotuner from waiting for a client's host callback.

A program holds XLA's lock on the GPU as a reader until its last callback has returned. The
autotuner needs that lock alone, and while it waits, no other program can start either.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Iterator

from outboard_server.xla.backend import GPU_PLATFORMS
from outboard_server.xla.options import Options

SLOW_SECONDS = 1.0
# A client that has run one slow program is probably about to run the next.
MEMORY_SECONDS = 10.0


class CallbackRuns:
    """The executions with host callbacks that are under way. Thread-safe."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._started: dict[object, float] = {}
        self._slow_until = -math.inf

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Never waits."""
        run = object()
        with self._changed:
            self._started[run] = time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                now = time.monotonic()
                if now - self._started.pop(run) >= SLOW_SECONDS:
                    self._slow_until = now + MEMORY_SECONDS
                self._changed.notify_all()

    def are_slow(self) -> bool:
        """Blocks for up to SLOW_SECONDS, to see whether those that have just begun end."""
        with self._changed:
            runs = self._started.copy()
            left = min(runs.values(), default=0) + SLOW_SECONDS - time.monotonic()
            have_ended = self._changed.wait_for(lambda: runs.keys().isdisjoint(self._started), left)
            return not have_ended or time.monotonic() < self._slow_until


callback_runs = CallbackRuns()
"""Like XLA's lock, it belongs to the process."""


def avoiding_waits(options: Options, platform: str) -> Options:
    """The options to compile with now: `options` itself, unless autotuning would wait."""
    if platform not in GPU_PLATFORMS or not callback_runs.are_slow():
        return options
    message = options.message
    message.env_option_overrides["xla_gpu_autotune_level"].int_field = 0
    return dataclasses.replace(options, serialized=message.SerializeToString(deterministic=True))
