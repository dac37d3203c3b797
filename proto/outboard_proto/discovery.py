"""How a user's clients find that user's servers on this machine, tokens included.

Each server keeps its owner's address in a private file, and locks the file while it runs. A client
believes only locked files, so it never sends a token to whoever took a dead server's port.
"""

from __future__ import annotations

import contextlib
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
        file.write(address.with_secret())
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
                found.append(addresses.parse(text))
            else:
                if text:  # an empty one is about to be locked
                    path.unlink()
    return found


def find(address: Address) -> Address | None:
    """The full address of this user's server that listens at `address`, if there is one."""
    hosts = ("127.0.0.1", "::1") if address.host == "localhost" else (address.host,)
    for server in running_servers():
        if server.host in hosts and (server.port, server.path) == (address.port, address.path):
            return server
    return None
