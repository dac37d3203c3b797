"""`outboard bench`."""

from __future__ import annotations

from typing import Annotated, Any

from outboard.cli.options import AddressOption, JsonOption, channel_to, chosen_server
from outboard.cli.output import Row, open_console, print_json, table
from outboard.cli.quantities import duration_option, size_option
from outboard.cli.text import printable
from outboard.formatting import format_milliseconds
from outboard_proto.sizes import format_size
from outboard_proto.v1.status_pb2 import ServerStatus, StatusRequest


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
    from outboard import connect, measuring  # NumPy stays out of `serve`'s supervisor

    server = chosen_server(address)
    with connect(server.with_secret()) as session:
        report = measuring.small_ops(session, seconds)
        with channel_to(address) as channel:
            status = channel.call("Status", StatusRequest(), ServerStatus)
        mine = next(each for each in status.sessions if each.id == session.id)
        room = min(mine.quota or largest * 4, status.pools[0].bytes_limit) // 4
        report["transport"] = mine.transport
        report["transfers"] = measuring.transfers(session, seconds, min(largest, room))
    if as_json:
        print_json(report)
        return
    console = open_console()
    console.print(printable(f"{session.platform} at {server}, over {mine.transport}"))
    console.print(
        f"An op and its fetch: {format_milliseconds(report['round_trip_seconds'])}, "
        f"and at worst {format_milliseconds(report['worst_round_trip_seconds'])}"
    )
    console.print(f"Dependent ops: {report['ops_per_second']:,.0f} a second")
    if report["transfers"]:
        console.print(table(list(map(_row, report["transfers"])), console.width))


def _row(transfer: dict[str, Any]) -> Row:
    row = {"Array": format_size(size := transfer["bytes"])}
    for way in ("upload", "download"):
        seconds = transfer[f"{way}_seconds"]
        row[way.title()] = f"{format_milliseconds(seconds)}, {size / seconds / 1e6:,.1f} MB/s"
    return row
