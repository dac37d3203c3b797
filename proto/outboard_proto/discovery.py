"""How a user's clients find that user's servers on this machine, tokens included.

Each server keeps its owner's address in a private file, and locks the file while it runs. A client
believes only locked files, since any other is a dead server's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from outboard_proto import addresses
from outboard_proto.addresses import Address
from outboard_proto.errors import InvalidArgument


def default_state_dir() -> Path:
    return platformdirs.user_state_path("outboard")


def _folder() -> Path:
    # A home folder may be shared by machines whose loopback addresses are not.
    return default_state_dir() / "servers" / os.uname().nodename


@contextlib.contextmanager
def announce(address: Address) -> Iterator[None]:
    _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=_folder(), suffix=".address") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        lines = filter(None, (address, address.shortcut))
        file.write("\n".join(each.with_secret() for each in lines))
        file.flush()
        yield


def running_servers() -> list[Address]:
    found = []
    for path in sorted(_folder().glob("*.address")):
        with contextlib.suppress(OSError, InvalidArgument), path.open() as file:
            text = file.read()
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                public, _, bound = text.partition("\n")
                shortcut = addresses.parse(bound) if bound else None
                found.append(dataclasses.replace(addresses.parse(public), shortcut=shortcut))
            else:
                if text:  # an empty one is about to be locked
                    path.unlink()
    return found


def find(address: Address) -> Address | None:
    """The full address of this user's server that listens at `address`, if there is one.

    A pin or a name that was asked for stays in force.
    """
    for server in running_servers():
        if server.place == address.place or _listens_at(server.shortcut or server, address):
            if address.asks_for_tls:
                return dataclasses.replace(server, pin=address.pin, tls_name=address.tls_name)
            return server
    return None


def _listens_at(bound: Address, wanted: Address) -> bool:
    if (bound.port, bound.path) != (wanted.port, wanted.path):
        return False
    if bound.is_wildcard:
        return wanted.is_local or wanted.is_wildcard or wanted.host == os.uname().nodename.lower()
    return bound.host in (("127.0.0.1", "::1") if wanted.host == "localhost" else (wanted.host,))
