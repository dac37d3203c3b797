"""Traced functions: registered on the server once, and called with one command."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from outboard.eager import dispatch, hosts, trees
from outboard.eager.context import context
from outboard.eager.devices import CustomDevice
from outboard.eager.operations import Operation
from outboard.eager.remote_session import Resource
from outboard.eager.tensors import Tensor
from outboard.eager.tracing import Trace
from outboard.eager.variables import Variable
from outboard_proto import shapes
from outboard_proto.errors import InvalidArgument, NotFound
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1 import operations_pb2
from outboard_proto.v1.ops_pb2 import ShowFunction, TraceStep

if TYPE_CHECKING:
    from outboard.eager.session import Session


class Function:
    """`input_specs` and `output_specs` are flat lists. Calls take and return the traced nesting."""

    def __init__(
        self,
        session: Session,
        body: Callable[..., Any],
        inputs: Sequence[Any],
        name: str,
        options: Mapping[str, bool],
    ) -> None:
        for option, value in options.items():
            if not isinstance(value, bool | np.bool_):
                raise InvalidArgument(f"the option {option} is True or False, not {value!r}")
        self.name = name
        self._session = session
        self._inputs = trees.outline(inputs)
        self.input_specs = [_spec_of(example) for example in trees.leaves(inputs)]
        trace, resource = Trace(session), Resource(session._remote)
        try:
            with context.changed(trace=trace, tapes=(), scope=None):
                result = body(*trees.rebuild(inputs, map(trace.add_parameter, self.input_specs)))
                outputs = [trace.number(session._as_tensor(leaf)) for leaf in trees.leaves(result)]
            uses = list(trace.variables.values())
            variables = [
                TraceStep.Finish.Variable(
                    variable=use.variable._resource.id,
                    parameter=use.parameter,
                    assigned=use.current if use.is_assigned else None,
                )
                for use in uses
            ]
            finish = TraceStep.Finish(
                outputs=outputs, variables=variables, options=options, name=name
            )
            reply = trace.ask(resource.id, finish=finish)
            self._captures = trace.captures
        finally:
            trace.end()
        self._outputs = trees.outline(result)
        self.output_specs = list(map(TensorSpec.from_wire, reply.specs))
        self._draws = reply.draws
        self._captured = [each for each in self._captures if isinstance(each, Tensor)]
        self._read = [each for each in self._captures if isinstance(each, Variable)]
        self._assigned = [use.variable for use in uses if use.is_assigned]

        def call(extra_outputs: int) -> Operation:
            message = operations_pb2.Operation(
                function=resource.id,
                output_count=len(outputs) + extra_outputs,
                record=bool(extra_outputs),
            )
            is_fixed = all(shapes.is_known(variable.shape) for variable in self._read)
            follows_specs = is_fixed and not reply.positions
            return Operation(
                session,
                name,
                message,
                follows_specs=follows_specs,
                has_effects=True,
                resource=resource,
            )

        self._calls: tuple[Operation, Operation] | None = (
            call(0),
            call(len(self._read) + self._draws),
        )
        """The plain call, and the one that also gives what its gradient needs."""

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, x)) for x in (self.input_specs, self.output_specs))
        return f"<outboard.Function {self.name}({inputs}) -> ({outputs})>"

    def __call__(self, *arguments: Any, device: int | str | CustomDevice | None = None) -> Any:
        plain, recording = self._operations()
        session, given = self._session, list[Any]()
        try:
            trees.match(self._inputs, arguments, given)
        except InvalidArgument as error:
            raise InvalidArgument(f"the arguments of function {self.name!r}: {error}") from None
        place = None if device is None else session._place(device)
        if not all([isinstance(each, Tensor) for each in given]):  # noqa: C419 (faster)
            near = session._place_among([*given, *self._captures], place)
            pairs = zip(given, self.input_specs, strict=True)
            given = [session._as_tensor(each, spec.dtype, near) for each, spec in pairs]
        if trace := context.trace_of(session):
            outputs = dispatch.execute(plain, [*given, *map(session._as_tensor, self._captures)])
            results = outputs[len(self.output_specs) :]
            for variable, value in zip(self._assigned, results, strict=True):
                trace.write(variable, value)
        else:
            inputs = given + self._captured
            if variables := self._read or self._assigned:
                place = session._place_among([*inputs, variables[0]], place)
                if isinstance(place, CustomDevice):
                    raise InvalidArgument(
                        f"function {self.name!r} uses variables, which are not on {place.name!r}"
                    )
            outputs = dispatch.run_eagerly(recording if context.tapes else plain, inputs, place)
            if context.tapes:
                self._record(plain, given, outputs)
        return trees.rebuild(self._outputs, iter(outputs))

    def _record(self, plain: Operation, arguments: list[Tensor], results: list[Tensor]) -> None:
        count = len(self.output_specs)
        values = iter(results[count:])
        inputs = [
            *arguments,
            *(x._watched(next(values)) if isinstance(x, Variable) else x for x in self._captures),
        ]
        dispatch.record(plain, inputs, results[:count], next(values, None))

    def graph(self, optimized: bool = False) -> str:
        """A listing of its nodes: as traced, or as its options rewrite them before XLA does."""
        question = ShowFunction(
            function=self._operations()[0].message.function, optimized=optimized
        )
        return self._session._remote.ask(show_function=question).text

    def remove(self) -> None:
        """Free it and its name. Functions that call it, and calls under way, are not affected."""
        self._operations()
        if self._session._functions.get(self.name) is self:
            del self._session._functions[self.name]
        self._calls = None
        self._captures, self._captured, self._read, self._assigned = [], [], [], []

    def _operations(self) -> tuple[Operation, Operation]:
        if self._calls is None:
            raise NotFound(f"function {self.name!r} was removed")
        return self._calls


def _spec_of(example: Any) -> TensorSpec:
    if isinstance(example, TensorSpec):
        return example
    if not isinstance(example, Tensor | Variable):
        example = hosts.to_array(example)
        return TensorSpec(example.shape, example.dtype)
    return example.spec
