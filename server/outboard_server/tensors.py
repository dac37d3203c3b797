"""Async-value tensors: device values that exist before their buffers do.

A tensor starts pending or, made from a buffer, ready. `Tensor.become` alone changes its state:

    pending -> ready | failed | released
    ready   -> released
    failed  -> released

"Ready" means that it has a buffer. The device may still be computing that buffer's contents.
"""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from outboard_proto import shapes
from outboard_proto.errors import Error, Internal
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1 import tensor_pb2

if TYPE_CHECKING:
    from outboard_server.store import Job

Buffer: TypeAlias = Any
"""One device's array. Only the `xla` package looks inside."""


@dataclass(frozen=True, eq=False)
class Memory:
    index: int
    device_id: int
    kind: str
    on_device: bool


@dataclass(frozen=True, eq=False, slots=True)
class TensorType:
    """What a tensor holds and where. A pending tensor may know neither."""

    spec: TensorSpec | None
    memory: Memory | None
    nbytes: int = 0
    device_bytes: int = 0
    wire_spec: tensor_pb2.TensorSpec | None = None


@functools.lru_cache(maxsize=1 << 16)
def tensor_type(spec: TensorSpec | None, memory: Memory | None) -> TensorType:
    """Equal types are nearly always one object, so long lists of them compare quickly."""
    if spec is None or memory is None or not shapes.is_known(spec.shape):
        return TensorType(spec, memory)
    size = spec.nbytes
    return TensorType(spec, memory, size, size if memory.on_device else 0, spec.to_wire())


UNKNOWN = tensor_type(None, None)


class State(enum.IntEnum):
    PENDING = 0
    READY = 1
    FAILED = 2
    RELEASED = 3


PENDING, READY, FAILED, RELEASED = State
_NEXT = ((READY, FAILED, RELEASED), (RELEASED,), (RELEASED,), ())


class Tensor:
    __slots__ = ("buffer", "error", "holds", "shared", "state", "type", "waiters")

    error: Error
    waiters: list[Job]

    def __init__(self, type: TensorType, buffer: Buffer = None) -> None:
        self.type = type
        self.buffer = buffer
        self.holds = 1  # its id, and each job that will read it
        self.shared = False  # something outside the store uses the buffer: never donate it
        if buffer is None:
            self.state = PENDING
            self.waiters = []
        else:
            self.state = READY

    def become(self, state: State, buffer: Buffer = None) -> None:
        if state not in _NEXT[self.state]:
            raise Internal(f"tensor {self.type.spec} cannot go from {self.state!r} to {state!r}")
        self.state = state
        self.buffer = buffer

    @property
    def spec(self) -> TensorSpec:
        """Of a tensor that is ready or was declared with one."""
        assert self.type.spec is not None
        return self.type.spec

    @property
    def memory(self) -> Memory:
        assert self.type.memory is not None
        return self.type.memory
