"""`outboard status`."""

from __future__ import annotations

import contextlib
import json
from typing import Annotated, Any

import typer
from google.protobuf.message import Message
from rich import filesize
from rich.console import Console
from rich.table import Table

from outboard.cli.options import AddressOption, chosen_server
from outboard.cli.text import printable
from outboard_proto.v1.status_pb2 import ServerStatus, StatusRequest


def status(
    address: AddressOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """Show a server's devices, and who uses them."""
    from outboard.wire.channel import Channel

    server = chosen_server(address)
    with contextlib.closing(Channel(server)) as channel:
        report = channel.call("Status", StatusRequest(), ServerStatus)
    if as_json:
        print(json.dumps(_as_dict(report), indent=2))
        return
    console = Console(markup=False, emoji=False, highlight=False)
    kind = printable(report.devices[0].kind)
    console.print(
        f"Outboard {printable(report.outboard_version)} at {server}: "
        f"{len(report.devices)} x {kind}, jaxlib {printable(report.jaxlib_version)}"
    )
    console.print(
        f"{filesize.decimal(report.bytes_in_use)} in use, {report.compilations:,} compilations, "
        f"{report.executions:,} executions"
    )
    console.print(_sessions(report) if report.sessions else "No sessions.")


def _sessions(report: ServerStatus) -> Table:
    table = Table("Session", "Name", "Transport", box=None, pad_edge=False)
    for heading in ("Memory", "Arrays", "Executions", "Device time"):
        table.add_column(heading, justify="right", no_wrap=True)
    for session in report.sessions:
        table.add_row(
            *map(printable, (session.id, session.name, session.transport)),
            filesize.decimal(session.bytes_in_use),
            f"{session.tensors:,}",
            f"{session.executions:,}",
            f"{session.device_seconds:.1f} s",
        )
    return table


def _as_dict(report: ServerStatus) -> dict[str, Any]:
    """Protobuf's own JSON would write the 64-bit counts as strings."""
    return _scalars(report) | {
        "devices": list(map(_scalars, report.devices)),
        "sessions": list(map(_scalars, report.sessions)),
    }


def _scalars(message: Message) -> dict[str, Any]:
    fields = message.DESCRIPTOR.fields
    return {field.name: getattr(message, field.name) for field in fields if not field.message_type}
