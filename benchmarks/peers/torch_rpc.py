"""torch.distributed.rpc over TensorPipe, with remote values held as RRefs."""

import contextlib
import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed import rpc
from torch.distributed.rpc import RRef

from peers.interface import Array, Peer
from peers.servers import HOST, free_port, module_server

SERVER = "server"
_ONE = torch.tensor(1.0)


def _keep(value: Any) -> Any:
    return value


def _add_one(ref: Any) -> Any:
    return ref.local_value() + _ONE


@torch.jit.script  # type: ignore[untyped-decorator]
def _script_keep(value: torch.Tensor) -> torch.Tensor:
    return value


@torch.jit.script  # type: ignore[untyped-decorator]
def _script_add_one(ref: RRef[torch.Tensor]) -> torch.Tensor:
    return ref.local_value() + 1


@torch.jit.script  # type: ignore[untyped-decorator]
def _script_wait(ref: RRef[torch.Tensor]) -> int:
    return int(ref.local_value().numel())


def _wait(ref: Any) -> None:
    ref.local_value()


def _own(value: torch.Tensor) -> Any:
    return rpc.RRef(value)


def _step_bundle(ref: Any) -> Any:
    tensors = ref.local_value()
    torch._foreach_add_(tensors, _ONE)  # in place, the counterpart of JAX's donation
    return tensors


def _step_refs(refs: list[Any]) -> list[Any]:
    tensors = [ref.local_value() for ref in refs]
    torch._foreach_add_(tensors, _ONE)
    return [rpc.RRef(tensor) for tensor in tensors]


def _item(ref: Any, index: int) -> Any:
    return ref.local_value()[index]


def _join(name: str, rank: int, port: int, channel: str) -> None:
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://{HOST}:{port}",
        _transports=["uv"] if channel else None,
        _channels=[channel] if channel else None,
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


class Client(Peer[Any]):
    """`channel` forces TCP; `bundle` keeps the step's 200 tensors behind one RRef;
    `script` runs the tiny op as TorchScript, which skips pickle and the GIL.
    """

    packages = ("torch",)

    def __init__(self, channel: str = "", bundle: bool = True, script: bool = False) -> None:
        self._channel, self._bundle, self._script = channel, bundle, script
        self._add_one = _script_add_one if script else _add_one
        self._port = free_port()

    def serve(self, scratch: Path) -> contextlib.AbstractContextManager[int]:
        return module_server(__name__, self._port, scratch, self._channel)

    def connect(self) -> None:
        _join("client", 1, self._port, self._channel)

    def close(self) -> None:
        rpc.shutdown(graceful=False)

    def put(self, value: Array) -> Any:
        if self._script:
            handle = rpc.remote(SERVER, _script_keep, (torch.from_numpy(value),))
            self.wait(handle)
            return handle
        return rpc.rpc_sync(SERVER, _own, (torch.from_numpy(value),))

    def get(self, handle: Any) -> Array:
        result: Array = handle.to_here().numpy()
        return result

    def add_one(self, handle: Any) -> Any:
        return rpc.remote(SERVER, self._add_one, (handle,))

    def wait(self, handle: Any) -> None:
        rpc.rpc_sync(SERVER, _script_wait if self._script else _wait, (handle,))

    def fused(self) -> Callable[[Any], Array]:
        return lambda handle: rpc.rpc_sync(SERVER, self._add_one, (handle,)).numpy()

    def put_state(self, values: Sequence[Array]) -> Any:
        if self._bundle:
            return rpc.remote(SERVER, _keep, ([torch.from_numpy(v) for v in values],))
        return super().put_state(values)

    def step(self, state: Any) -> Any:
        if self._bundle:
            return rpc.remote(SERVER, _step_bundle, (state,))
        return rpc.rpc_sync(SERVER, _step_refs, (state,))

    def get_state(self, state: Any, index: int) -> Array:
        if not self._bundle:
            return super().get_state(state, index)
        result: Array = rpc.rpc_sync(SERVER, _item, (state, index)).numpy()
        return result


def serve_forever(port: int, channel: str) -> None:
    _join(SERVER, 0, port, channel)
    signal.pause()
