"""Handles of variables: values on the server that can change, and outlive the session if named."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from outboard.eager import dispatch
from outboard.eager.context import context
from outboard.eager.operations import Operation
from outboard.eager.operators import Operators
from outboard.eager.remote_session import Resource
from outboard.eager.shape_cache import aval_of
from outboard.eager.tensors import RemoteTensor, Tensor
from outboard_proto.dtypes import DType
from outboard_proto.errors import InvalidArgument
from outboard_proto.framing import Array
from outboard_proto.shapes import PartialShape, TensorSpec
from outboard_proto.v1 import operations_pb2
from outboard_proto.v1.operations_pb2 import Access
from outboard_proto.v1.ops_pb2 import OpenVariable, StoredVariable

if TYPE_CHECKING:
    from outboard.eager.session import Session


@dataclass(frozen=True)
class VariableInfo:
    container: str
    name: str
    declared: TensorSpec
    """What every assignment must fit."""
    spec: TensorSpec
    """Of its value now."""
    device: int

    @classmethod
    def from_wire(cls, message: StoredVariable) -> Self:
        declared, spec = map(TensorSpec.from_wire, (message.declared, message.value))
        return cls(message.container, message.name, declared, spec, message.device)


class Variable(Operators):
    """Wherever a tensor is expected, a variable stands for its value at that moment."""

    def __init__(
        self,
        session: Session,
        name: str | None,
        container: str,
        spec: TensorSpec,
        device: int,
        owner: str,
    ) -> None:
        self.name, self.container, self.spec, self.device = name or None, container, spec, device
        self._session = session
        self._resource = Resource(session._remote)
        self._key: Hashable = (id(session), owner, container, name or self._resource.id)
        self._accesses: dict[int, Operation] = {}
        request = OpenVariable(
            container=container, name=name, spec=spec.to_wire(), device=device, owner=owner
        )
        session._remote.tell(self._resource.id, open_variable=request)

    def __repr__(self) -> str:
        where = f" in {self.container!r}" if self.container else ""
        name = f"{self.name!r}{where}" if self.name else "(private)"
        return f"<outboard.Variable {name} {self.spec} on device {self.device}>"

    @property
    def shape(self) -> PartialShape:
        """The handle's, which may be partial."""
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    def _hint(self) -> TensorSpec:
        return self.spec

    def numpy(self) -> Array:
        return self.read().numpy()

    def read(self) -> Tensor:
        """A snapshot, which later assignments do not change."""
        if trace := context.trace_of(self._session):
            return self._watched(trace.read(self))
        return self._watched(self._access(Access.ACTION_READ)[0])

    def _watched(self, value: Tensor) -> Tensor:
        if isinstance(value, RemoteTensor):
            value._aval = aval_of(self.spec)
        for tape in context.tapes:
            tape._record_read(self, value)
        return value

    def assign(self, value: Any) -> None:
        self._update(Access.ACTION_ASSIGN, value)

    def assign_add(self, value: Any) -> None:
        """Add a value of the same shape, atomically."""
        self._update(Access.ACTION_ASSIGN_ADD, value)

    def assign_sub(self, value: Any) -> None:
        self._update(Access.ACTION_ASSIGN_SUB, value)

    def delete(self) -> None:
        """Free its value, for every session. It may be assigned again."""
        if context.trace_of(self._session):
            raise InvalidArgument("a traced function cannot delete a variable")
        self._access(Access.ACTION_DELETE)

    def _update(self, action: Access.Action, given: Any) -> None:
        session = self._session
        value = session._as_tensor(given, self.dtype, self.device)
        # The server checks too. This puts the error at the line that caused it.
        if (spec := value._hint()) is not None and not self.spec.admits(spec):
            raise InvalidArgument(f"{self!r} cannot take {spec}")
        if (trace := context.trace_of(session)) is None:
            self._access(action, value)
            return
        with context.changed(tapes=()):
            value = value._op("StopGradient")
            if action != Access.ACTION_ASSIGN:
                current = trace.read(self)
                total = current._op("AddN", value)  # unlike Sub, it refuses to broadcast
                value = total if action == Access.ACTION_ASSIGN_ADD else current - value
        trace.write(self, value)

    def _access(self, action: Access.Action, *inputs: Tensor) -> list[Tensor]:
        if (operation := self._accesses.get(action)) is None:
            is_read = action == Access.ACTION_READ
            message = operations_pb2.Operation(
                access=Access(variable=self._resource.id, action=action), output_count=int(is_read)
            )
            operation = self._accesses[action] = Operation(
                self._session,
                Access.Action.Name(action).removeprefix("ACTION_").lower(),
                message,
                follows_specs=False,
                has_effects=not is_read,
            )
        return dispatch.run_eagerly(operation, inputs, self.device)
