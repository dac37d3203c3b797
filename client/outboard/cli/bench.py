"""`outboard bench`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from outboard.cli.options import AddressOption, JsonOption, channel_to, chosen_server
from outboard.cli.output import Row, open_console, print_json, table
from outboard.cli.quantities import duration_option, size_option
from outboard.cli.text import printable
from outboard_proto.errors import DataLoss
from outboard_proto.sizes import format_size
from outboard_proto.v1.status_pb2 import ServerStatus, StatusRequest

if TYPE_CHECKING:
    from outboard import Session

_CHAIN = 2000
_FIRST_SIZE, _GROWTH = 1 << 10, 32


def bench(
    address: AddressOption = None,
    seconds: Annotated[
        float, duration_option(None, "How long to repeat each measurement.", "1s")
    ] = 1,
    largest: Annotated[
        int,
        size_option(
            None, "The largest transfer. A slow link or a quota stops short of it.", "256MiB"
        ),
    ] = 256 << 20,
    as_json: JsonOption = False,
) -> None:
    """Measure what this link to a server gives: latency, small ops, and transfers each way."""
    from outboard import connect

    server = chosen_server(address)
    with connect(server.with_secret()) as session:
        report = _small_ops(session, seconds)
        with channel_to(address) as channel:
            status = channel.call("Status", StatusRequest(), ServerStatus)
        mine = next(each for each in status.sessions if each.id == session.id)
        room = min(mine.quota or largest * 4, status.pools[0].bytes_limit) // 4
        report["transport"] = mine.transport
        report["transfers"] = _transfers(session, seconds, min(largest, room))
    if as_json:
        print_json(report)
        return
    console = open_console()
    console.print(printable(f"{session.platform} at {server}, over {mine.transport}"))
    console.print(
        f"An op and its fetch: {_milliseconds(report['round_trip_seconds'])}, "
        f"and at worst {_milliseconds(report['worst_round_trip_seconds'])}"
    )
    console.print(f"Dependent ops: {report['ops_per_second']:,.0f} a second")
    if report["transfers"]:
        console.print(table(list(map(_row, report["transfers"])), console.width))


def _times(action: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    while not times or sum(times) < seconds:
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return times


def _small_ops(session: Session, seconds: float) -> dict[str, Any]:
    x = session.tensor(np.zeros(8, np.float32))

    def chain(length: int) -> None:
        y = x
        for _ in range(length):
            y = y + 1
        if (result := y.numpy()[0]) != length:
            raise DataLoss(f"the server added 1 to 0, {length} times, and got {result}")

    chain(2)  # which compiles
    trips = _times(lambda: chain(1), seconds)
    return {
        "round_trip_seconds": statistics.median(trips),
        "worst_round_trip_seconds": max(trips),
        "ops_per_second": _CHAIN / statistics.median(_times(lambda: chain(_CHAIN), seconds)),
    }


def _transfers(session: Session, seconds: float, largest: int) -> list[dict[str, Any]]:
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
            _times(lambda: session.tensor(array).wait(), seconds / 2)
        ),
        "download_seconds": statistics.median(_times(tensor.numpy, seconds / 2)),
    }


def _row(transfer: dict[str, Any]) -> Row:
    row = {"Array": format_size(size := transfer["bytes"])}
    for way in ("upload", "download"):
        seconds = transfer[f"{way}_seconds"]
        row[way.title()] = f"{_milliseconds(seconds)}, {size / seconds / 1e6:,.1f} MB/s"
    return row


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms"
