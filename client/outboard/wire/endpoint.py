"""Which server to use and as whom, from arguments and the environment."""

from __future__ import annotations

import contextlib
import dataclasses
import getpass
import os
import socket
import sys
from pathlib import Path

from outboard_proto import addresses, discovery
from outboard_proto.addresses import Address
from outboard_proto.errors import InvalidArgument

ADDRESS_VARIABLE = "OUTBOARD_ADDRESS"
TRANSPORT_VARIABLE = "OUTBOARD_TRANSPORT"
_TRANSPORTS = ("auto", "grpc", "tcp", "local")


def configured_address() -> str | None:
    """OUTBOARD_ADDRESS, unless it is unset or blank."""
    return os.environ.get(ADDRESS_VARIABLE, "").strip() or None


def transport() -> str:
    name = os.environ.get(TRANSPORT_VARIABLE, "").strip().lower() or "auto"
    if name not in _TRANSPORTS:
        raise InvalidArgument(f"{TRANSPORT_VARIABLE} is {name!r}, but must be one of {_TRANSPORTS}")
    return name


def resolve(text: str) -> Address:
    """Parse an address, and find the token that it lacks."""
    address = addresses.parse(text)
    transport()  # so that every command refuses a bad one
    if address.token:
        return address
    if token := os.environ.get("OUTBOARD_TOKEN", "").strip():
        return dataclasses.replace(address, token=addresses.parse_token(token))
    return discovery.find(address) or address


def session_name() -> str:
    user = str(os.getuid())
    with contextlib.suppress(KeyError, OSError):  # containers often run as a user with no name
        user = getpass.getuser()
    script = Path(sys.argv[0]).name if sys.argv and sys.argv[0] else "python"
    name = os.environ.get("OUTBOARD_NAME") or f"{user}@{socket.gethostname()} {script}"
    return name.encode(errors="replace").decode()
