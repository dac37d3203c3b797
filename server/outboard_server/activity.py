"""Where work is timed: for the server's meters, and for each session's timelines."""

from __future__ import annotations

import bisect
import threading
import time
from collections.abc import Sequence

from outboard_proto.v1.recordings_pb2 import Recording, Span

MAX_SPANS = 500_000
_MAX_NAME_LENGTH = 100
_SHORTEST_QUEUE_SECONDS = 200e-6  # anything less is bookkeeping, and no wait

QUEUE, COMPILE, EXECUTION = Span.KIND_QUEUE, Span.KIND_COMPILE, Span.KIND_EXECUTION
UPLOAD, DOWNLOAD, CALLBACK = Span.KIND_UPLOAD, Span.KIND_DOWNLOAD, Span.KIND_CALLBACK
BOUNDS = tuple(step * 10.0**power for power in range(-4, 3) for step in (1, 2.5, 5))
"""The buckets' upper bounds, in seconds. A last bucket takes the rest."""


class Distribution:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = [0] * (len(BOUNDS) + 1)
        self._seconds = 0.0
        self._bytes = 0

    def add(self, seconds: float, bytes: int = 0) -> None:
        bucket = bisect.bisect_left(BOUNDS, seconds)
        with self._lock:
            self._counts[bucket] += 1
            self._seconds += seconds
            self._bytes += bytes

    def read(self) -> tuple[list[int], float, int]:
        """Each bucket's own count, and the sums of the seconds and of the bytes."""
        with self._lock:
            return self._counts[:], self._seconds, self._bytes


class Meters:
    """Brief programs take no time slice, and are not timed."""

    def __init__(self) -> None:
        self.queue = Distribution()
        self.execution = Distribution()
        self.compile = Distribution()
        self.upload = Distribution()
        self.download = Distribution()


class Activity:
    """Any thread may report a span, at its end. `started` is from `time.perf_counter`."""

    def __init__(self, meters: Meters) -> None:
        self.recordings: dict[int, Recording] = {}
        self._meters = {
            QUEUE: meters.queue,
            COMPILE: meters.compile,
            UPLOAD: meters.upload,
            DOWNLOAD: meters.download,
            EXECUTION: meters.execution,
        }

    def measure(
        self, kind: Span.Kind, name: object, started: float, devices: Sequence[int], size: int = 0
    ) -> None:
        seconds = time.perf_counter() - started
        self._meters[kind].add(seconds, size)
        if self.recordings and (kind != QUEUE or seconds >= _SHORTEST_QUEUE_SECONDS):
            self.record(kind, name, started, devices, size)

    def record(
        self, kind: Span.Kind, name: object, started: float, devices: Sequence[int], size: int = 0
    ) -> None:
        """For timelines alone."""
        ended = time.perf_counter()
        for recording in list(self.recordings.values()):
            if len(recording.spans) >= MAX_SPANS:
                recording.dropped += 1
                continue
            recording.spans.add(
                kind=kind,
                name=str(name)[:_MAX_NAME_LENGTH],
                started=max(started, recording.started),
                ended=ended,
                device_ids=devices,
                bytes=size,
            )
