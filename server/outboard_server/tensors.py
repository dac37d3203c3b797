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
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from outboard_proto import shapes
from outboard_proto.errors import Error, Internal, InvalidArgument
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1 import tensor_pb2

if TYPE_CHECKING:
    from outboard_proto.framing import Array
    from outboard_server.memory.ledger import Account
    from outboard_server.store import Job

MAX_EXTENT = (1 << 56) - 1

Buffer: TypeAlias = Any
"""One device's array. Only the `xla` package looks inside."""


@dataclass(frozen=True, eq=False)
class Memory:
    index: int
    device_id: int
    kind: str
    on_device: bool
    pool: int
    """What it is counted with. The last pool is the host's."""


@dataclass(frozen=True, eq=False, slots=True)
class TensorType:
    """What a tensor holds and where. A pending tensor may know neither."""

    spec: TensorSpec | None
    memory: Memory | None
    nbytes: int = 0
    device_bytes: int = 0
    wire_spec: tensor_pb2.TensorSpec | None = None
    pool: int = 0


def check_extent(spec: TensorSpec) -> None:
    """jaxlib aborts on a shape whose lengths multiply to too much, even if one of them is 0."""
    if math.prod(filter(None, spec.shape or ())) > MAX_EXTENT:
        raise InvalidArgument(
            f"no array can be {spec}: its lengths, zeros aside, multiply to 2^56 or more"
        )


@functools.lru_cache(maxsize=1 << 16)
def tensor_type(spec: TensorSpec | None, memory: Memory | None) -> TensorType:
    """Equal types are nearly always one object, so long lists of them compare quickly."""
    if spec is not None and 0 in (spec.shape or ()):  # any other is refused for its bytes
        check_extent(spec)
    if spec is None or memory is None or not shapes.is_known(spec.shape):
        return TensorType(spec, memory)
    size = spec.nbytes
    return TensorType(
        spec, memory, size, size if memory.on_device else 0, spec.to_wire(), memory.pool
    )


UNKNOWN = tensor_type(None, None)


class Swapped:
    """An array that is off its device. Any thread may read it."""

    layout: object = None
    """How it lay on the device, unless that was the default."""

    def read(self) -> Array:
        """May block on a disk."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise the error of the program that should have computed it, if there was one."""


class Storage:
    """Keeps a buffer that tensors and variables share, or that may be off its device.

    Its value never changes, and it is never donated. Any thread may read `contents`. All other
    changes are the ledger's.
    """

    __slots__ = (
        "__weakref__",
        "contents",
        "holders",
        "is_leaving",
        "is_resident",
        "is_shared",
        "last_used",
        "payer",
        "pins",
        "type",
    )

    def __init__(
        self, type: TensorType, contents: Buffer | Swapped, is_shared: bool = True
    ) -> None:
        self.type = type
        self.contents = contents
        self.is_shared = is_shared
        """If not, it is only on loan from one tensor, which takes its buffer back."""
        self.is_resident = not isinstance(contents, Swapped)
        """Whether it has room on its device. Its contents may still be on their way."""
        self.is_leaving = False
        """Its buffer is being copied off the device."""
        self.holders: dict[Account, None] = {}
        self.payer: Account | None = None
        self.pins = 0
        self.last_used = -math.inf


class State(enum.IntEnum):
    PENDING = 0
    READY = 1
    FAILED = 2
    RELEASED = 3


PENDING, READY, FAILED, RELEASED = State
_NEXT = ((READY, FAILED, RELEASED), (RELEASED,), (RELEASED,), ())


class Tensor:
    __slots__ = ("buffer", "error", "holds", "state", "storage", "type", "waiters")

    buffer: Buffer
    """Absent while it has a storage, so that the usual case costs no test."""
    error: Error
    waiters: list[Job]

    def __init__(self, type: TensorType, buffer: Buffer = None) -> None:
        self.type = type
        self.buffer = buffer
        self.holds = 1  # its id, and each job that will read it
        self.storage: Storage | None = None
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

    @classmethod
    def of(cls, storage: Storage) -> Tensor:
        """A view that no store holds."""
        tensor = cls(storage.type, storage)
        tensor.keep_in(storage)
        return tensor

    def keep_in(self, storage: Storage) -> None:
        self.storage = storage
        del self.buffer

    @property
    def contents(self) -> Buffer | Swapped:
        """Of a tensor that is ready."""
        return self.buffer if self.storage is None else self.storage.contents

    @property
    def is_shared(self) -> bool:
        return self.storage is not None and self.storage.is_shared

    @property
    def spec(self) -> TensorSpec:
        """Of a tensor that is ready or was declared with one."""
        assert self.type.spec is not None
        return self.type.spec

    @property
    def memory(self) -> Memory:
        assert self.type.memory is not None
        return self.type.memory
