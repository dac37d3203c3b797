"""Outboard through its op API, with no JAX in the client."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import outboard
from peers.interface import STATE_COUNT, STATE_SHAPE, Array, Peer
from peers.servers import outboard_server


class Client(Peer[Any]):
    """`function` sends the tiny op as a call of a traced function; step always does."""

    packages = ("outboard", "grpcio")

    def __init__(self, function: bool = False) -> None:
        self.calls_function = function
        self._add_one: Callable[[Any], Any] = lambda x: x + 1

    def serve(self, scratch: Path) -> contextlib.AbstractContextManager[int]:
        return outboard_server(scratch)

    def connect(self) -> None:
        self._session = outboard.connect()
        if self.calls_function:
            self._add_one = self._session.function(self._add_one, outboard.TensorSpec(None))

    def close(self) -> None:
        self._session.close()

    def device(self) -> str:
        return self._session.platform

    def put(self, value: Array) -> Any:
        handle = self._session.tensor(value)
        self.wait(handle)
        return handle

    def get(self, handle: Any) -> Array:
        array: Array = handle.numpy()
        return array

    def add_one(self, handle: Any) -> Any:
        return self._add_one(handle)

    def wait(self, handle: Any) -> None:
        handle.wait()

    def put_state(self, values: Sequence[Array]) -> list[Any]:
        specs = [outboard.TensorSpec(STATE_SHAPE)] * STATE_COUNT
        self._step = self._session.function(lambda xs: [x + 1 for x in xs], specs)
        return [self.put(value) for value in values]

    def step(self, state: list[Any]) -> Any:
        return self._step(state)
