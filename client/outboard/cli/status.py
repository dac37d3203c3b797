"""`outboard status` and `outboard evict`."""

from __future__ import annotations

from typing import Annotated

import typer

from outboard.cli import dashboard
from outboard.cli.options import AddressOption, JsonOption, channel_to
from outboard.cli.output import as_dict, open_console, print_json
from outboard.cli.text import printable, sendable
from outboard_proto.v1.admin_pb2 import EvictRequest, EvictResponse
from outboard_proto.v1.status_pb2 import ServerStatus, StatusRequest


def status(address: AddressOption = None, as_json: JsonOption = False) -> None:
    """Show a server's devices, and who uses them."""
    with channel_to(address) as channel:
        report = channel.call("Status", StatusRequest(), ServerStatus)
    if as_json:
        print_json(as_dict(report))
    else:
        console = open_console()
        console.print(dashboard.totals(channel.address, report, console.width))


def evict(
    id: Annotated[str, typer.Argument(metavar="ID", help="As `status` and `top` show it.")],
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="What to tell its client.", show_default=False)
    ] = "",
    address: AddressOption = None,
) -> None:
    """End a session and free its arrays. Only the owner may end those of other tokens."""
    request = EvictRequest(session_id=sendable(id, "the id"), reason=sendable(reason, "the reason"))
    with channel_to(address) as channel:
        name = channel.call("Evict", request, EvictResponse).session_name
    open_console().print(printable(f"Evicted session {request.session_id} ({name})."))
