"""Builds a graph node by node, inferring each result as it goes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from outboard_proto import shapes
from outboard_proto.errors import InvalidArgument, ResourceExhausted
from outboard_proto.shapes import PartialShape, TensorSpec
from outboard_server.graphs.graph import Action, Call, Gradient, Graph, Node, Seed
from outboard_server.graphs.inference import infer, shaped_name
from outboard_server.graphs.options import Options
from outboard_server.ops import BoundOp, Fact
from outboard_server.ops.definition import Trait
from outboard_server.ops.dtype_sets import INEXACT

MAX_SIZE = 100_000
"""Nodes, with every call inlined. A gradient counts as three times its function, and a node counts
once more for each 8 tensors that it touches and each 4 KiB of constants that it holds."""
MAX_DEPTH = 16
"""Calls and gradients inside one another."""
MAX_INTERFACE = 8192
"""Parameters, and likewise outputs."""

_DEFAULT_OPTIONS = Options()


class Draft:
    """A graph under construction. It checks nothing."""

    def __init__(self) -> None:
        self.facts: list[Fact] = []
        self.parameters: list[int] = []
        self.nodes: list[Node] = []

    def add_parameter(self, fact: Fact) -> int:
        self.parameters.append(len(self.facts))
        self.facts.append(fact)
        return self.parameters[-1]

    def add_node(
        self, action: Action, inputs: Iterable[int], results: Sequence[Fact], draws: range
    ) -> Node:
        outputs = tuple(range(len(self.facts), len(self.facts) + len(results)))
        self.facts += results
        self.nodes.append(Node(action, tuple(inputs), outputs, draws))
        return self.nodes[-1]

    def refine(self, tensor: int, spec: TensorSpec, name: str) -> None:
        self.facts[tensor] = self.facts[tensor].refined(spec, name)

    def finish(self, outputs: Iterable[int], draws: Iterable[Seed], options: Options) -> Graph:
        specs = tuple(fact.spec for fact in self.facts)
        return Graph(
            specs, tuple(self.parameters), tuple(self.nodes), tuple(outputs), tuple(draws), options
        )


class Builder:
    """Checks all that it is given. A call that raises has changed nothing.

    Nodes are numbered from 0 in the order in which they are added, and so are tensors.
    """

    def __init__(self) -> None:
        self._draft = Draft()
        self._draws: list[Seed] = []
        self.size = 0

    @property
    def node_count(self) -> int:
        return len(self._draft.nodes)

    def spec(self, tensor: int) -> TensorSpec:
        return self._fact(tensor).spec

    def add_parameter(self, spec: TensorSpec) -> int:
        """Parameters may be added at any time, as a trace finds the tensors that it captures."""
        _check_limit("parameters", len(self._draft.parameters) + 1, MAX_INTERFACE)
        return self._draft.add_parameter(Fact(spec))

    def add_op(self, op: BoundOp, inputs: Sequence[int]) -> tuple[int, ...]:
        if len(inputs) != len(op.slots):
            raise InvalidArgument(f"{op} was bound to {len(op.slots)} inputs, not {len(inputs)}")
        return self._add(op, inputs)

    def add_call(self, graph: Graph, inputs: Sequence[int]) -> tuple[int, ...]:
        return self._add(Call(graph), inputs)

    def add_gradient(
        self, node: int, cotangents: Mapping[int, int], inputs: Sequence[int]
    ) -> tuple[int | None, ...]:
        """Differentiate an earlier node, which draws the same random numbers again.

        `cotangents` maps positions of its outputs to tensors. The result has a tensor for each of
        the input positions in `inputs`, or None for one that is unconnected. One node is added,
        even if all are: its inputs are the earlier node's and then the cotangents, and its outputs
        are the tensors returned.
        """
        if not 0 <= node < self.node_count:
            raise InvalidArgument(f"there is no node {node}; the trace has {self.node_count}")
        forward = self._draft.nodes[node]
        if isinstance(forward.action, Call):
            graph = forward.action.graph
        else:
            graph = single_op(forward.action, [self.spec(i) for i in forward.inputs])
        action = _gradient(graph, tuple(cotangents), inputs)
        results = self._add(action, [*forward.inputs, *cotangents.values()], forward.draws)
        return tuple(map(dict(zip(action.inputs, results, strict=True)).get, inputs))

    def set_shape(self, tensor: int, shape: PartialShape) -> TensorSpec:
        """Merge in more knowledge, which is checked again for each concrete signature."""
        self._draft.refine(tensor, TensorSpec(shape, self.spec(tensor).dtype), shaped_name(tensor))
        return self.spec(tensor)

    def finish(self, outputs: Sequence[int], options: Options = _DEFAULT_OPTIONS) -> Graph:
        _check_limit("outputs", len(outputs), MAX_INTERFACE)
        for tensor in outputs:
            self._fact(tensor)
        return self._draft.finish(outputs, self._draws, options)

    def _fact(self, tensor: int) -> Fact:
        facts = self._draft.facts
        if not 0 <= tensor < len(facts):
            raise InvalidArgument(f"there is no tensor {tensor}; the trace has {len(facts)}")
        return facts[tensor]

    def _add(
        self, action: Action, inputs: Sequence[int], replayed: range | None = None
    ) -> tuple[int, ...]:
        if not isinstance(action, BoundOp):
            _check_limit("levels of calls and gradients", action.graph.depth + 1, MAX_DEPTH)
        size = self.size + Node(action, tuple(inputs), (0,) * _count(action), range(0)).cost
        _check_limit("nodes, with its calls inlined", size, MAX_SIZE)
        results = infer(action, [self._fact(i) for i in inputs])
        self.size, first = size, len(self._draws)
        if replayed is None:
            self._draws += _seeds(action)
        draws = range(first, len(self._draws)) if replayed is None else replayed
        return self._draft.add_node(action, inputs, results, draws).outputs


class Vjp(NamedTuple):
    graph: Graph
    """Takes the forward arguments and then the cotangents, and the forward call's random state."""
    inputs: tuple[int, ...]
    """The positions that its outputs are the gradients of. The others are unconnected."""


def vjp(graph: Graph, outputs: Sequence[int], inputs: Sequence[int]) -> Vjp:
    """Differentiate the outputs at some positions with respect to the parameters at others."""
    action = _gradient(graph, outputs, inputs)
    specs = [*graph.parameter_specs, *(graph.specs[graph.outputs[i]] for i in outputs)]
    return Vjp(single_op(action, specs, graph.options), action.inputs)


def single_op(
    action: Action, specs: Sequence[TensorSpec], options: Options = _DEFAULT_OPTIONS
) -> Graph:
    """The graph of one node, such as an eager op."""
    builder = Builder()
    parameters = [builder.add_parameter(spec) for spec in specs]
    return builder.finish(builder._add(action, parameters), options)


def _gradient(graph: Graph, outputs: Sequence[int], inputs: Sequence[int]) -> Gradient:
    _check_positions("output", outputs, len(graph.outputs))
    _check_positions("input", inputs, len(graph.parameters))
    for position in outputs:
        if (spec := graph.specs[graph.outputs[position]]).dtype not in INEXACT:
            raise InvalidArgument(f"output {position} is {spec}, which has no gradient")
    connected = set(graph.connected(outputs))
    return Gradient(graph, tuple(outputs), tuple(i for i in inputs if i in connected))


def _check_positions(kind: str, positions: Sequence[int], count: int) -> None:
    if len(set(positions)) < len(positions) or not all(0 <= i < count for i in positions):
        shown = shapes.describe(tuple(positions[:16]))
        raise InvalidArgument(f"a gradient needs distinct {kind}s in [0, {count}), not {shown}")


def _check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ResourceExhausted(f"a function has at most {limit} {what}; this one needs {count}")


def _count(action: Action) -> int:
    if isinstance(action, BoundOp):
        return action.output_count
    return len(action.graph.outputs if isinstance(action, Call) else action.inputs)


def _seeds(action: Action) -> Sequence[Seed]:
    if not isinstance(action, BoundOp):
        return action.graph.draws
    random = Trait.RANDOM in action.traits
    return [(action.attributes["seed"], action.attributes["seed2"])] if random else []
