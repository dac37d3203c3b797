"""Tensor handles. They return at once, and learn their shapes when they are asked."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from outboard.eager import hosts
from outboard.eager.operators import Operators
from outboard.eager.shape_cache import AbstractValue, aval_of
from outboard.wire.receivers import Answer
from outboard_proto import errors, shapes
from outboard_proto.dtypes import DType
from outboard_proto.errors import Error, FailedPrecondition
from outboard_proto.framing import Array
from outboard_proto.shapes import PartialShape, TensorSpec
from outboard_proto.v1.ops_pb2 import Describe, OpCommand
from outboard_proto.v1.outboard_pb2 import Command, Reply
from outboard_proto.v1.transfers_pb2 import Attach, Wait

if TYPE_CHECKING:
    from outboard.eager.devices import CustomDevice
    from outboard.eager.session import Session

LENGTHS, RANK, DTYPE = Describe.NEED_LENGTHS, Describe.NEED_RANK, Describe.NEED_DTYPE


class Tensor(Operators):
    """An immutable array on the server, on a custom device or in a trace."""

    __slots__ = ("__weakref__", "_session", "device")

    device: int | CustomDevice | None
    """The id of its device, or its custom device. None in a trace."""

    def _describe(self, need: Describe.Need) -> TensorSpec:
        raise NotImplementedError

    def _hint(self) -> TensorSpec | None:
        try:
            return self._describe(DTYPE)
        except Error:
            return None

    def _shape_if_known(self) -> tuple[int, ...] | None:
        """Asks nobody."""
        return None

    @property
    def session(self) -> Session:
        return self._session

    @property
    def spec(self) -> TensorSpec:
        """The dtype, and as much of the shape as is known without waiting for a value."""
        return self._describe(DTYPE)

    @property
    def dtype(self) -> DType:
        return self._describe(DTYPE).dtype

    @property
    def shape(self) -> PartialShape:
        """Waits only if a length is not known yet. A traced or parallel tensor's may be partial."""
        return self._describe(LENGTHS).shape

    @property
    def ndim(self) -> int | None:
        shape = self._describe(RANK).shape
        return None if shape is None else len(shape)

    @property
    def size(self) -> int | None:
        return math.prod(shape) if shapes.is_known(shape := self.shape) else None

    def set_shape(self, shape: Iterable[int | None] | None) -> None:
        """Check the shape against this one. In a trace, merge it in."""
        shapes.merge(self.shape, shapes.parse(shape))

    def to(self, device: int | str | CustomDevice) -> Tensor:
        """A tensor with this value on a device."""
        same = self._session._place(device) == self.device
        return self if same else self._op("Identity", device=device)

    def __copy__(self) -> Tensor:
        return self

    def __deepcopy__(self, memo: object) -> Tensor:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a tensor belongs to its session; pickle its numpy() instead")


class RemoteTensor(Tensor):
    __slots__ = ("_aval", "_id")

    device: int

    def __init__(self, session: Session, id: int, device: int, aval: AbstractValue) -> None:
        self._session = session
        self._id = id
        self.device = device
        self._aval = aval

    def __del__(self) -> None:
        try:  # noqa: SIM105 (faster)
            self._session._release(self._id)
        except AttributeError:
            pass  # Ctrl-C came before it had an id

    def __repr__(self) -> str:
        try:
            what = str(self._ask(DTYPE))
        except Error as error:
            what = f"failed with {error!r},"
        return f"<outboard.Tensor {what} on device {self.device}>"

    def _hint(self) -> TensorSpec | None:
        try:
            return self._aval.spec or self._ask(DTYPE)
        except Error:
            return None

    def _shape_if_known(self) -> tuple[int, ...] | None:
        spec = self._aval.spec
        return spec.shape if spec and shapes.is_known(spec.shape) else None

    @property
    def spec(self) -> TensorSpec:
        spec = self._aval.spec
        if spec is not None and shapes.is_known(spec.shape):
            return spec
        return self._ask(DTYPE, is_shown=True)

    def _describe(self, need: Describe.Need) -> TensorSpec:
        spec = self._aval.spec
        if spec is not None and (
            need == DTYPE or (spec.shape is not None and (need == RANK or None not in spec.shape))
        ):
            return spec
        return self._ask(need, is_shown=True)

    def _ask(self, need: Describe.Need, is_shown: bool = False) -> TensorSpec:
        command = Command(op=OpCommand(describe=Describe(tensor=self._id, need=need)))
        reply, _ = self._request(command) if is_shown else self._session._stream.request(command)
        return self._learn(TensorSpec.from_wire(reply.op.specs[0]))

    def _learn(self, spec: TensorSpec) -> TensorSpec:
        self._session._shape_cache.learn(self._aval, spec)
        if not self._aval.is_exact:
            self._aval = aval_of(spec)
        return spec

    def _request(self, command: Command) -> tuple[Reply, memoryview]:
        try:
            return self._session._stream.request(command)
        except Error as error:
            self._session._remote.note_raised(error)
            raise

    def numpy(self) -> Array:
        """Wait for the value, and fetch a copy."""
        return self._array(*self._request(self._fetch()))

    def _fetch(self) -> Command:
        command = Command()
        command.fetch.tensor = self._id
        return command

    def _array(self, reply: Reply, data: memoryview) -> Array:
        aval = self._aval
        spec = aval.spec if aval.is_exact and aval.is_settled else None
        spec = spec or self._learn(TensorSpec.from_wire(reply.array))
        return np.ndarray(spec.known_shape, spec.dtype, data)

    def wait(self) -> None:
        """Block until the device has computed it, and raise its failure if it has one."""
        self._request(Command(wait=Wait(tensor=self._id)))


def fetch_all(tensors: Sequence[Any]) -> list[Any]:
    """The values of the tensors among these. Every request leaves before the first wait."""
    answers = {}
    for position, tensor in enumerate(tensors):
        if isinstance(tensor, RemoteTensor):
            stream, command = tensor._session._stream, tensor._fetch()
            command.id, answers[position] = stream.new_ids(), Answer()
            stream.send(command, receiver=answers[position])
    values = []
    for position, tensor in enumerate(tensors):
        if (answer := answers.get(position)) is None:
            values.append(tensor.numpy() if isinstance(tensor, Tensor) else tensor)
            continue
        try:
            values.append(tensor._array(answer.wait(), answer.data))
        except Error as error:
            tensor._session._remote.note_raised(error)
            raise
    return values


class PendingTensor(RemoteTensor):
    """Ops may use it at once, and run when it gets its value."""

    __slots__ = ()

    def __del__(self) -> None:
        self._session._remote.pending.discard(self._id)
        super().__del__()

    def attach(self, value: Any) -> None:
        """Give it its value, once. A value that does not fit is refused, and it stays pending."""
        array = hosts.to_array(value, hosts.dtype_for(value, self.dtype))
        spec = TensorSpec(array.shape, array.dtype)
        command = Command(attach=Attach(tensor=self._id, spec=spec.to_wire()))
        self._session._remote.spend_on_array(self.device, array.nbytes)
        self._session._stream.request(command, [array])
        self._session._remote.pending.discard(self._id)
        self._aval = aval_of(spec)

    def fail(self, reason: str | Exception) -> None:
        """Fail it, and all that depends on it. A reason that is no `outboard.Error` is Aborted."""
        remote = self._session._remote
        if self._id not in remote.pending:
            raise FailedPrecondition("only a pending tensor can fail, but this one has its outcome")
        remote.fail(self._id, reason if isinstance(reason, Error) else errors.Aborted(str(reason)))
