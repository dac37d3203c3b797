"""Timing a session's connection: small ops, and transfers each way."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from outboard.eager.session import Session
from outboard.eager.tensors import RemoteTensor
from outboard_proto.errors import DataLoss
from outboard_proto.sizes import format_size

_CHAIN = 2000
_FIRST_SIZE, _GROWTH = 1 << 10, 32


def _times(action: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    while not times or sum(times) < seconds:
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return times


def _chain(session: Session) -> Callable[[int], None]:
    """A function that runs so many dependent ops, and fetches the result."""
    x = session.tensor(np.zeros(8, np.float32))

    def chain(length: int) -> None:
        y = x
        for _ in range(length):
            y = y + 1
        if (result := y.numpy()[0]) != length:
            raise DataLoss(f"the server added 1 to 0, {length} times, and got {result}")

    chain(2)  # which compiles
    return chain


def round_trips(session: Session, seconds: float) -> dict[str, Any]:
    trips = _times(functools.partial(_chain(session), 1), seconds)
    return {"round_trip_seconds": statistics.median(trips), "worst_round_trip_seconds": max(trips)}


def small_ops(session: Session, seconds: float) -> dict[str, Any]:
    report = round_trips(session, seconds)
    chains = _times(functools.partial(_chain(session), _CHAIN), seconds)
    return report | {"ops_per_second": _CHAIN / statistics.median(chains)}


def transfers(session: Session, seconds: float, largest: int) -> list[dict[str, Any]]:
    results, size = [], min(_FIRST_SIZE, largest)
    while size:
        results.append(result := _transfer(session, seconds, size))
        is_slow = max(result["upload_seconds"], result["download_seconds"]) > seconds / 2
        size = 0 if size == largest or is_slow else min(size * _GROWTH, largest)
    return results


def _transfer(session: Session, seconds: float, size: int) -> dict[str, Any]:
    # Random, so that a tunnel that compresses gains nothing.
    array = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8)
    tensor = session.tensor(array)
    if not np.array_equal(tensor.numpy(), array):
        raise DataLoss(f"an array of {format_size(size)} came back changed")
    return {
        "bytes": size,
        "upload_seconds": statistics.median(
            _times(lambda: cast(RemoteTensor, session.tensor(array)).wait(), seconds / 2)
        ),
        "download_seconds": statistics.median(_times(tensor.numpy, seconds / 2)),
    }
