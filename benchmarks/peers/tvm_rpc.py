"""Apache TVM RPC. Kernels are compiled ahead of time (not timed), then uploaded.

TVM calls are synchronous and write into outputs the caller allocates, so dropped
outputs are pooled: otherwise each op would cost three round trips, not one.
"""

from __future__ import annotations

import contextlib
import signal
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm
from tvm import rpc, te

from peers.interface import STATE_COUNT, STATE_SHAPE, Array, Peer
from peers.servers import HOST, free_port, module_server

Shape = tuple[int, ...]


class Buffer:
    __slots__ = ("_pool", "shape", "tensor")

    def __init__(self, tensor: Any, shape: Shape, pool: list[Any] | None = None) -> None:
        self.tensor, self.shape, self._pool = tensor, shape, pool

    def __del__(self) -> None:
        if self._pool is not None:
            self._pool.append(self.tensor)


def _kernel(name: str, shape: tuple[Any, ...], count: int) -> Any:
    def plus_one(x: Any) -> Any:
        return te.compute(shape, lambda *index: x[index] + 1.0, name=f"{x.name}_out")

    inputs = [te.placeholder(shape, "float32", name=f"x{i}") for i in range(count)]
    function = te.create_prim_func([*inputs, *map(plus_one, inputs)])
    return function.with_attr("global_symbol", name)


class Client(Peer[Buffer]):
    packages = ("apache-tvm",)

    def __init__(self) -> None:
        self._port = free_port()
        self._pools: dict[Shape, list[Any]] = defaultdict(list)

    @contextlib.contextmanager
    def serve(self, scratch: Path) -> Iterator[int]:
        kernels = {
            "add_one": _kernel("add_one", (te.var("n"),), 1),
            "step": _kernel("step", STATE_SHAPE, STATE_COUNT),
        }
        self._library = scratch / "kernels.so"
        tvm.compile(tvm.IRModule(kernels), target="llvm").export_library(str(self._library))
        with module_server(__name__, self._port, scratch) as pid:
            yield pid

    def connect(self) -> None:
        self._session = rpc.connect(HOST, self._port)
        self._session.upload(str(self._library))
        module = self._session.load_module(self._library.name)
        self._add_one, self._step = module["add_one"], module["step"]
        self._device = self._session.cpu()

    def close(self) -> None:
        self._pools.clear()

    def _output(self, shape: Shape) -> Buffer:
        pool = self._pools[shape]
        tensor = pool.pop() if pool else tvm.runtime.empty(shape, "float32", self._device)
        return Buffer(tensor, shape, pool)

    def put(self, value: Array) -> Buffer:
        buffer = self._output(value.shape)
        buffer.tensor.copyfrom(value)
        return buffer

    def get(self, handle: Buffer) -> Array:
        result: Array = handle.tensor.numpy()
        return result

    def add_one(self, handle: Buffer) -> Buffer:
        result = self._output(handle.shape)
        self._add_one(handle.tensor, result.tensor)
        return result

    def wait(self, handle: Buffer) -> None:
        pass

    def step(self, state: list[Buffer]) -> list[Buffer]:
        results = [self._output(buffer.shape) for buffer in state]
        self._step(*[buffer.tensor for buffer in state + results])
        return results


def serve_forever(port: int) -> None:
    _server = rpc.Server(HOST, port=port, port_end=port + 1)  # stops when collected
    signal.pause()
