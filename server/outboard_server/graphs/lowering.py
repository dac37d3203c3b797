"""Turns a graph and a concrete signature into StableHLO. It runs nothing, on any device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from outboard_proto.errors import Internal, InvalidArgument
from outboard_proto.shapes import TensorSpec
from outboard_server.graphs import checks
from outboard_server.graphs.graph import Call, Gradient, Graph, Node
from outboard_server.graphs.inference import check_arguments
from outboard_server.graphs.optimizer import optimize
from outboard_server.ops import BoundOp, Fact
from outboard_server.ops.definition import Array

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

_Traced = tuple[list[Array], list[Array]]
"""Results, and the flags of the checks on the way to them."""


@dataclass(frozen=True, slots=True, eq=False)
class LoweredGraph:
    """A module for XLA, and how to call it.

    It takes every argument of the graph, static and unused ones too, and then the random state if
    the graph draws. It returns the graph's outputs, and then the flags if there are `reports`.
    """

    exported: jax.export.Exported
    compiler_options: Mapping[str, str]
    reports: tuple[checks.Report, ...]
    optimized: Graph
    """The graph that the module was made from; `str` lists it."""

    @property
    def module(self) -> bytes:
        """StableHLO, as a portable artifact."""
        return self.exported.mlir_module_serialized


def lower(
    graph: Graph,
    specs: Sequence[TensorSpec],
    values: Mapping[int, NDArray[Any]],
    platform: str,
    name: str = "program",
) -> LoweredGraph:
    """Specialize a graph. `values` holds the argument at each of `graph.static_parameters`."""
    if platform not in PLATFORMS:
        raise InvalidArgument(f"{platform!r} is not one of the platforms {', '.join(PLATFORMS)}")
    check_arguments(graph, specs)
    facts = [Fact(spec) for spec in specs]
    for position in graph.static_parameters:
        facts[position] = Fact.of(values[position]).refined(specs[position], f"argument {position}")
    optimized = optimize(graph, facts)
    tracer = _Tracer()

    def program(*arguments: Array) -> list[Array]:
        keys = arguments[-1] if graph.draws else None
        outputs, flags = tracer.trace(optimized, arguments[: len(specs)], keys)
        return [*outputs, jnp.concatenate(flags)] if flags else outputs

    program.__name__ = name  # JAX makes the module's name of it
    state = [TensorSpec([len(graph.draws), 2], np.uint32)] if graph.draws else []
    avals = [jax.ShapeDtypeStruct(spec.known_shape, spec.dtype) for spec in (*specs, *state)]
    with jax.enable_x64(True):
        # Unlike an export, a plain lowering may turn large constants into extra arguments.
        exported = jax.export.export(jax.jit(program, keep_unused=True), platforms=[platform])(
            *avals
        )
    return LoweredGraph(exported, graph.options.for_xla(), tuple(tracer.reports), optimized)


class _Tracer:
    """Runs an optimized graph on JAX's tracers. Each node is traced once, so reports and flags
    come out in the same order."""

    def __init__(self) -> None:
        self.reports: list[checks.Report] = []

    def trace(self, graph: Graph, arguments: Sequence[Array], keys: Array) -> _Traced:
        arrays = dict(zip(graph.parameters, arguments, strict=True))
        flags: list[Array] = []
        for node in graph.nodes:
            inputs = [arrays[i] for i in node.inputs]
            own_keys = keys[node.draws.start : node.draws.stop] if node.draws else None
            results, own_flags = self._trace_node(graph, node, inputs, own_keys)
            arrays.update(zip(node.outputs, results, strict=True))
            flags += own_flags
        return [arrays[i] for i in graph.outputs], flags

    def _trace_node(self, graph: Graph, node: Node, inputs: list[Array], keys: Array) -> _Traced:
        action = node.action
        if isinstance(action, BoundOp):
            return self._trace_op(action, inputs, [graph.specs[i] for i in node.outputs], keys)
        if isinstance(action, Call):

            def function(arguments: list[Array], keys: Array) -> _Traced:
                return self.trace(action.graph, arguments, keys)

            traced: _Traced = jax.jit(function)(inputs, keys)
            return traced
        return self._trace_gradient(action, inputs, keys)

    def _trace_op(
        self, op: BoundOp, inputs: list[Array], specs: list[TensorSpec], keys: Array
    ) -> _Traced:
        key = None if keys is None else jax.random.wrap_key_data(keys[0], impl="threefry2x32")
        results, found = op.lower(inputs, specs, key)
        for array, spec in zip(results, specs, strict=True):
            if (array.shape, array.dtype) != (spec.shape, spec.dtype):
                actual = TensorSpec(array.shape, array.dtype)
                raise Internal(f"{op} gave {actual}, but its shape rule says {spec}")
        encoded = [checks.encode(op.name, check) for check in found]
        self.reports += [report for report, _ in encoded]
        return results, [flags for _, flags in encoded]

    def _trace_gradient(self, action: Gradient, inputs: list[Array], keys: Array) -> _Traced:
        count = len(action.graph.parameters)

        def forward(*watched: Array) -> _Traced:
            arguments = dict(enumerate(inputs[:count]))
            arguments.update(zip(action.inputs, watched, strict=True))
            outputs, flags = self.trace(action.graph, list(arguments.values()), keys)
            return [outputs[i] for i in action.outputs], flags

        _, pull_back, flags = jax.vjp(forward, *(inputs[i] for i in action.inputs), has_aux=True)
        # For complex numbers, TensorFlow's gradient is the conjugate of JAX's.
        gradients = pull_back([jnp.conj(cotangent) for cotangent in inputs[count:]])
        return [jnp.conj(gradient) for gradient in gradients], flags
