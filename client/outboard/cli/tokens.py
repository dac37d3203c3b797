"""`outboard token create`, `list` and `revoke`."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

import typer

from outboard.cli.options import AddressOption, JsonOption, channel_to
from outboard.cli.output import Row, as_dict, open_console, print_json, table
from outboard.cli.quantities import size_option
from outboard.cli.text import counted, printable, sendable
from outboard_proto.sizes import format_size
from outboard_proto.v1.admin_pb2 import (
    CreateTokenRequest,
    CreateTokenResponse,
    ListTokensRequest,
    ListTokensResponse,
    RevokeTokenRequest,
    RevokeTokenResponse,
    TokenInfo,
)

app = typer.Typer(help="Let others use your server. Only its owner can.", no_args_is_help=True)

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="Such as its holder's.")]


def _permission_option(help: str) -> Any:
    return typer.Option(metavar="PERMISSION", help=f"{help} May be repeated.", show_default=False)


@app.command()
def create(
    name: NameArgument,
    memory: Annotated[
        int | None, size_option(None, "The quota of all its sessions and variables.", "no quota")
    ] = None,
    weight: Annotated[
        float, typer.Option(metavar="N", help="Its share of device time. The owner's is 1.")
    ] = 1,
    allow: Annotated[
        list[str] | None, _permission_option("Grant what it would lack: kernels.")
    ] = None,
    deny: Annotated[
        list[str] | None,
        _permission_option("Withhold one of variables, share, persist and checkpoints."),
    ] = None,
    address: AddressOption = None,
) -> None:
    """Make a token, and print its holder's address. It cannot be shown again."""
    request = CreateTokenRequest(
        name=sendable(name, "the name"),
        memory=memory,
        weight=weight,
        allow=_permissions(allow),
        deny=_permissions(deny),
    )
    with channel_to(address) as channel:
        secret = channel.call("CreateToken", request, CreateTokenResponse).secret
    print(dataclasses.replace(channel.address, token=secret).with_secret())


def _permissions(arguments: list[str] | None) -> list[str]:
    words = [word for argument in arguments or () for word in argument.split(",")]
    return [sendable(word, "a permission").lower() for word in words]


@app.command("list")
def list_tokens(address: AddressOption = None, as_json: JsonOption = False) -> None:
    """Show the tokens and their rights."""
    with channel_to(address) as channel:
        tokens = channel.call("ListTokens", ListTokensRequest(), ListTokensResponse).tokens
    if as_json:
        print_json(list(map(as_dict, tokens)))
    elif tokens:
        console = open_console()
        rows, words = list(map(_row, tokens)), ("Permissions", "Created")
        console.print(table(rows, console.width, names=["Name"], words=words, spare=["Created"]))
    else:
        print("No tokens but the owner's.")


def _row(token: TokenInfo) -> Row:
    return {
        "Name": token.name,
        "Memory": format_size(token.memory) if token.memory else "-",
        "Weight": f"{token.weight:g}",
        "Permissions": ",".join(token.permissions) or "-",
        "Created": token.created.partition("T")[0],
    }


@app.command()
def revoke(name: NameArgument, address: AddressOption = None) -> None:
    """Withdraw a token and end its sessions. Its variables stay, for the next of its name."""
    request = RevokeTokenRequest(name=sendable(name, "the name"))
    with channel_to(address) as channel:
        ended = channel.call("RevokeToken", request, RevokeTokenResponse).sessions_ended
    open_console().print(
        printable(f"Revoked {request.name} and ended {counted(ended, 'session')}.")
    )
