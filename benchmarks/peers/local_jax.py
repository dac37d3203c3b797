"""Floor: JAX in this process. Transfers are forced to copy, as a CPU device need not."""

from __future__ import annotations

import contextlib
from pathlib import Path

import jax
import numpy as np

from peers.interface import Array, Peer

_add_one = jax.jit(lambda x: x + 1)
_step = jax.jit(lambda xs: [x + 1 for x in xs], donate_argnums=0)


class Client(Peer[jax.Array]):
    packages: tuple[str, ...] = ("jax", "jaxlib")

    def serve(self, scratch: Path) -> contextlib.AbstractContextManager[int | None]:
        return contextlib.nullcontext()

    def connect(self) -> None:
        self._on_cpu = jax.default_backend() == "cpu"

    def device(self) -> str:
        return str(jax.devices()[0].device_kind)

    def close(self) -> None:
        pass

    def put(self, value: Array) -> jax.Array:
        array: jax.Array = jax.device_put(value, may_alias=False)
        return array.block_until_ready()

    def get(self, handle: jax.Array) -> Array:
        return np.array(handle) if self._on_cpu else np.asarray(handle)

    def add_one(self, handle: jax.Array) -> jax.Array:
        result: jax.Array = _add_one(handle)
        return result

    def wait(self, handle: jax.Array) -> None:
        handle.block_until_ready()

    def step(self, state: list[jax.Array]) -> list[jax.Array]:
        result: list[jax.Array] = _step(state)
        return result
