"""Outboard through its JAX plugin: the local JAX workloads, with only the address set."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from peers import local_jax
from peers.interface import Array
from peers.servers import HOST, server_process


@contextlib.contextmanager
def outboard_server(scratch: Path) -> Iterator[int]:
    """Run `outboard serve`, and point this process's OUTBOARD_ADDRESS at it."""
    address = scratch / "address"
    argv = [
        *(sys.executable, "-m", "outboard", "serve"),
        *("--listen", f"{HOST}:0"),
        *("--address-file", str(address)),
        *("--state-dir", str(scratch / "state")),
    ]
    with server_process(argv, scratch, address.exists) as pid:
        os.environ["OUTBOARD_ADDRESS"] = address.read_text().strip()
        yield pid


class Client(local_jax.Client):
    packages = ("outboard", "jax", "grpcio")

    def serve(self, scratch: Path) -> contextlib.AbstractContextManager[int]:
        return outboard_server(scratch)

    def connect(self) -> None:
        if "outboard" not in jax.devices()[0].client.platform_version:
            raise RuntimeError("JAX's default device is not Outboard's")

    def get(self, handle: jax.Array) -> Array:
        return np.asarray(handle)
