"""A trace: ops become nodes of a graph on the server, which infers each result as it is added."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from outboard.eager.context import context
from outboard.eager.dispatch import foreign
from outboard.eager.operations import Operation
from outboard.eager.remote_session import Resource
from outboard.eager.tensors import Tensor
from outboard_proto import shapes
from outboard_proto.errors import FailedPrecondition, InvalidArgument
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.ops_pb2 import BeginTrace, Describe, OpReply, TraceStep

if TYPE_CHECKING:
    from outboard.eager.session import Session
    from outboard.eager.variables import Variable

_MAX_REMEMBERED = 1 << 14


class TracedTensor(Tensor):
    """Stands for the values that a function will be called with."""

    __slots__ = ("_number", "_trace")

    def __init__(self, trace: Trace, number: int) -> None:
        self._session = trace.session
        self.device = None
        self._trace = trace
        self._number = number

    def _describe(self, need: Describe.Need) -> TensorSpec:
        return self._trace.specs[self._number]

    def set_shape(self, shape: Iterable[int | None] | None) -> None:
        self._trace.set_shape(self._number, shape)

    def numpy(self) -> NoReturn:
        raise FailedPrecondition(
            f"{self!r} has no value, since it stands for every call's; Python cannot branch on it "
            "(use SelectV2), and to see it, return it from the function"
        )

    def __repr__(self) -> str:
        return f"<outboard.Tensor {self.spec}, traced as %{self._number}>"


@dataclass(eq=False)
class VariableUse:
    variable: Variable
    current: int
    """The number of the tensor that is its value at this point of the trace."""
    parameter: int | None = None
    is_assigned: bool = False


class Trace:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.specs: list[TensorSpec] = []
        """By tensor number."""
        self.captures: list[Tensor | Variable] = []
        """What the parameters after the function's own arguments take."""
        self.variables: dict[Hashable, VariableUse] = {}
        self._outer = context.trace
        self._captured: dict[int, int] = {}
        self._parameter_count = self._node_count = 0
        self._resource: Resource | None = Resource(session._remote)
        session._remote.tell(self._resource.id, begin_trace=BeginTrace())

    def end(self) -> None:
        self._resource = None
        self.captures, self.variables, self._captured = [], {}, {}

    def ask(self, id: int = 0, **step: Any) -> OpReply:
        return self.session._remote.ask(id, trace_step=self._step(**step))

    def _step(self, **step: Any) -> TraceStep:
        if self._resource is None:
            raise FailedPrecondition("this tensor's trace has ended")
        return TraceStep(trace=self._resource.id, **step)

    def add_parameter(self, spec: TensorSpec) -> TracedTensor:
        self.session._remote.tell(0, trace_step=self._step(parameter=spec.to_wire()))
        self._parameter_count += 1
        self.specs.append(spec)
        return TracedTensor(self, len(self.specs) - 1)

    def number(self, tensor: Tensor) -> int:
        """A tensor from outside becomes one more parameter."""
        if isinstance(tensor, TracedTensor):
            if tensor._trace is self:
                return tensor._number
            outer = self._outer
            while outer is not tensor._trace:
                if outer is None:
                    raise InvalidArgument(f"{tensor!r} is of another trace; return it from there")
                outer = outer._outer
        if tensor._session is not self.session:
            raise foreign("a traced function")
        if id(tensor) not in self._captured:
            self._captured[id(tensor)] = self.add_parameter(tensor.spec)._number
            self.captures.append(tensor)
        return self._captured[id(tensor)]

    def add(
        self, operation: Operation, inputs: Sequence[Tensor], forward_node: int
    ) -> tuple[list[Tensor], int]:
        """Return the results and the node's number. Waits only for specs that it has not seen."""
        numbers = [self.number(tensor) for tensor in inputs]
        node = TraceStep.Node(
            operation=operation.message, inputs=numbers, forward_node=forward_node
        )
        remembered = self.session._traced_results
        key = (operation.uid, *[self.specs[number] for number in numbers])
        if (specs := remembered.get(key)) is not None:
            self.session._remote.tell(0, trace_step=self._step(node=node))
        else:
            specs = list(map(TensorSpec.from_wire, self.ask(node=node).specs))
            if len(remembered) >= _MAX_REMEMBERED:
                remembered.clear()
            if operation.follows_specs:
                remembered[key] = specs
        first = len(self.specs)
        self.specs += specs
        self._node_count += 1
        return [TracedTensor(self, n) for n in range(first, len(self.specs))], self._node_count - 1

    def set_shape(self, number: int, shape: Iterable[int | None] | None) -> None:
        step = TraceStep.SetShape(tensor=number, shape=shapes.to_wire(shapes.parse(shape)))
        self.specs[number] = TensorSpec.from_wire(self.ask(set_shape=step).specs[0])

    def read(self, variable: Variable) -> Tensor:
        """A new handle each time: to a tape, every read is a source of its own."""
        if (use := self.variables.get(variable._key)) is None:
            position = self._parameter_count
            use = VariableUse(variable, self.add_parameter(variable.spec)._number, position)
            self.variables[variable._key] = use
            self.captures.append(variable)
        return TracedTensor(self, use.current)

    def write(self, variable: Variable, value: Tensor) -> None:
        number = self.number(value)
        if (shape := shapes.merge(value.shape, variable.shape)) != value.shape:
            self.set_shape(number, shape)
        use = self.variables.setdefault(variable._key, VariableUse(variable, number))
        use.current, use.is_assigned = number, True
