"""A client's operations, checked and put in one form, whatever their kind. No I/O."""

from __future__ import annotations

import functools
import re
import reprlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from outboard_proto import attributes
from outboard_proto.errors import InvalidArgument, ResourceExhausted
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.operations_pb2 import Access, Gradient, Op, Operation
from outboard_server import graphs, ops
from outboard_server.graphs import Graph
from outboard_server.graphs.graph import Seed
from outboard_server.ops import BoundOp, Fact
from outboard_server.ops.definition import Trait
from outboard_server.variables.store import Handle

MAX_ATTRIBUTES = 64
# Inference runs on the session's stream. A larger function's outputs start as its trace found them.
_MAX_INFERRED_SIZE = 256
_MAX_PROGRAM_NAME = 100
_UPDATES = {
    Access.ACTION_ASSIGN_ADD: ops.bind("AddV2", {}, 2),
    Access.ACTION_ASSIGN_SUB: ops.bind("Sub", {}, 2),
}

Specs = Sequence[TensorSpec]


@dataclass(frozen=True, eq=False, slots=True)
class Routine:
    """Its arguments are the command's inputs with the variables in `reads` put among them. Its
    results are the command's outputs, and then the new values of the variables in `writes`."""

    name: str
    input_count: int
    output_count: int
    infer: Callable[[Specs], Specs]
    """From the arguments' partial specs to the outputs'. Quick."""
    graph: Callable[[Specs], Graph] | None = None
    """None: the results are the arguments, and nothing is computed."""
    identity: Hashable = None
    """Equal, in any session, for routines with the same graphs."""
    op: BoundOp | None = None
    static: tuple[int, ...] = ()
    """The positions of the arguments whose values decide shapes."""
    draws: tuple[Seed, ...] = ()
    replays: bool = False
    """It takes its random state as one more input."""
    reads: tuple[tuple[int, Handle], ...] = ()
    """By position among the arguments, in order."""
    writes: tuple[Handle, ...] = ()
    deletes: Handle | None = None
    asserts: bool = False
    function: Routine | None = None
    """The function that it is a gradient of."""

    @property
    def program_name(self) -> str:
        """For timelines and errors. One program updates all the variables of a shape."""
        if isinstance(self.identity, int):
            return "update"
        return _program_name(self.name)

    @property
    def keys(self) -> list[Hashable]:
        """Of the variables that it uses."""
        handles = [*(handle for _, handle in self.reads), *self.writes, self.deletes]
        return list({handle.key: None for handle in handles if handle})

    @property
    def is_plain(self) -> bool:
        """Whether its program is all that there is to it."""
        return not (self.static or self.reads or self.has_effects or self.draws)

    @property
    def has_effects(self) -> bool:
        return self.asserts or bool(self.writes) or not self.output_count


class Scope(NamedTuple):
    """Looks up a session's ids."""

    function: Callable[[int], Routine]
    variable: Callable[[int], Handle]


@functools.lru_cache(maxsize=1024)
def _program_name(name: str) -> str:
    return "_".join(re.findall(r"\w+", name[:_MAX_PROGRAM_NAME]))


def resolve(operation: Operation, input_count: int, scope: Scope) -> Routine:
    """The routine for a Run with this many inputs."""
    if operation.HasField("access"):
        routine = _access(operation.access, scope)
    else:
        stated = operation
        while stated.HasField("gradient"):
            stated = stated.gradient.forward
        replays = stated is not operation and stated.HasField("function")
        replays = replays and bool(scope.function(stated.function).draws)
        routine = computation(operation, input_count - replays, scope)
        if replays:
            routine = replace(routine, replays=True, input_count=routine.input_count + 1)
    if input_count != routine.input_count:
        raise InvalidArgument(
            f"{routine.name} takes {routine.input_count} inputs, but {input_count} were given"
        )
    return routine


def computation(operation: Operation, count: int, scope: Scope, depth: int = 0) -> Routine:
    """An op, a function or a gradient. `count` is the number of inputs, which only an op needs."""
    match operation.WhichOneof("kind"):
        case "op":
            return _op(bind(operation.op, count))
        case "function":
            return scope.function(operation.function)
        case "gradient":
            if depth >= graphs.MAX_DEPTH:
                raise ResourceExhausted(f"gradients nest at most {graphs.MAX_DEPTH} deep")
            request = operation.gradient
            count -= len(request.outputs)
            return _gradient(request, computation(request.forward, count, scope, depth + 1))
    raise InvalidArgument("an operation here must be an op, a function or a gradient")


def bind(op: Op, input_count: int) -> BoundOp:
    name, values = reprlib.repr(op.name).strip("'"), {}
    if len(op.attributes) > MAX_ATTRIBUTES:
        raise InvalidArgument(f"{name}: no op has {len(op.attributes)} attributes")
    for key, value in op.attributes.items():
        try:
            values[key] = attributes.from_wire(value)
        except InvalidArgument as error:
            raise InvalidArgument(f"{name}: attribute {reprlib.repr(key)}: {error}") from None
    return ops.bind(op.name, values, input_count)


def function(
    name: str, graph: Graph, reads: Sequence[tuple[int, Handle]], writes: Sequence[Handle]
) -> Routine:
    """Takes time in proportion to the graph, so that later uses of the routine do not."""
    hash(graph)
    count = len(graph.outputs) - len(writes)

    def infer(specs: Specs) -> Specs:
        try:
            if graph.size > _MAX_INFERRED_SIZE:
                graphs.check_arguments(graph, specs)
                return graph.output_specs[:count]
            return [fact.spec for fact in graphs.infer_graph(graph, list(map(Fact, specs)))[:count]]
        except InvalidArgument as error:
            raise InvalidArgument(f"{name}: {error}") from None

    return Routine(
        name=name,
        input_count=len(graph.parameters) - len(reads),
        output_count=count,
        infer=infer,
        graph=lambda specs: graph,
        identity=graph,
        static=graph.static_parameters,
        draws=graph.draws,
        reads=tuple(sorted(reads, key=lambda read: read[0])),
        writes=tuple(writes),
        asserts=_asserts(graph),
    )


def _asserts(graph: Graph) -> bool:
    return not graph.options.debug_stripper and any(
        Trait.DEBUG in action.traits if isinstance(action, BoundOp) else _asserts(action.graph)
        for action in (node.action for node in graph.nodes)
    )


def _op(op: BoundOp) -> Routine:
    is_random = Trait.RANDOM in op.traits
    return Routine(
        name=op.name,
        input_count=len(op.slots),
        output_count=op.output_count,
        infer=lambda specs: [fact.spec for fact in op.infer(list(map(Fact, specs)))],
        graph=lambda specs: graphs.single_op(op, specs),
        identity=op,
        op=op,
        static=op.static_inputs,
        draws=((op.attributes["seed"], op.attributes["seed2"]),) if is_random else (),
        asserts=Trait.DEBUG in op.traits,
    )


def _gradient(request: Gradient, forward: Routine) -> Routine:
    name, count = f"the gradient of {forward.name}", forward.input_count + len(forward.reads)
    outputs, inputs = tuple(request.outputs), tuple(request.inputs)
    if len(inputs) > count or any(position >= count for position in inputs):
        raise InvalidArgument(f"{name} needs inputs below {count}, not {reprlib.repr(inputs)}")

    def graph(specs: Specs) -> Graph:
        assert forward.graph is not None
        found = graphs.vjp(forward.graph(specs[:count]), outputs, inputs)
        if found.inputs != inputs:
            unconnected = sorted(set(inputs).difference(found.inputs))
            raise InvalidArgument(f"{name}: inputs {reprlib.repr(unconnected)} are unconnected")
        return found.graph

    return Routine(
        name=name,
        input_count=count + len(outputs),
        output_count=len(inputs),
        infer=lambda specs: [specs[position] for position in inputs],
        graph=graph,
        identity=(forward.identity, outputs, inputs),
        static=forward.static,
        draws=forward.draws,
        function=forward.function or (None if forward.op else forward),
    )


def _access(request: Access, scope: Scope) -> Routine:
    handle, action = scope.variable(request.variable), request.action
    name = str(handle.key)

    def fits(specs: Specs) -> Specs:
        handle.check(specs[-1])
        return ()

    def update(specs: Specs) -> Graph:
        if specs[0] != specs[1]:
            raise InvalidArgument(f"{name} holds {specs[0]}, so it cannot change by {specs[1]}")
        return graphs.single_op(_UPDATES[action], specs)

    if action == Access.ACTION_READ:
        return Routine(name, 0, 1, lambda specs: specs, reads=((0, handle),))
    if action == Access.ACTION_ASSIGN:
        return Routine(name, 1, 0, fits, writes=(handle,))
    if action == Access.ACTION_DELETE:
        return deletion(handle)
    if action not in _UPDATES:
        raise InvalidArgument(f"{action} is not the number of an action on a variable")
    # Unlike the op, an update does not broadcast, so it must not find the op's programs.
    return Routine(name, 1, 0, fits, update, action, reads=((0, handle),), writes=(handle,))


def deletion(handle: Handle) -> Routine:
    return Routine(str(handle.key), 0, 0, lambda specs: (), deletes=handle)
