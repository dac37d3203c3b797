"""Outboard through its JAX plugin: the local JAX workloads, with only the address set."""

from __future__ import annotations

import contextlib
from pathlib import Path

import jax
import numpy as np

from peers import local_jax
from peers.interface import Array
from peers.servers import outboard_server


class Client(local_jax.Client):
    packages = ("outboard", "jax", "grpcio")

    def serve(self, scratch: Path) -> contextlib.AbstractContextManager[int]:
        return outboard_server(scratch)

    def connect(self) -> None:
        if "outboard" not in jax.devices()[0].client.platform_version:
            raise RuntimeError("JAX's default device is not Outboard's")

    def get(self, handle: jax.Array) -> Array:
        return np.asarray(handle)
