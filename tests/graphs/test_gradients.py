"""Gradients, against finite differences and known derivatives."""

from dataclasses import replace

import numpy as np
import pytest

from graphs.running import execute, graph_of, lower, run, trace
from op_cases import CASES, ROW, X, Z, i32
from outboard_proto.errors import InvalidArgument
from outboard_proto.shapes import TensorSpec
from outboard_server import graphs
from outboard_server.ops.dtype_sets import INEXACT

ANY, SCALAR = TensorSpec(None), TensorSpec([])
ONE, THREE = np.float32(1), np.float32(3)


def in_double_precision(case):
    inputs = [
        x.astype(np.result_type(x, 1.0, float)) if x.dtype in INEXACT else x for x in case.inputs
    ]
    return replace(case, inputs=tuple(inputs))


def is_smooth(case):
    """Whether the case has float inputs and outputs, away from where the op is not smooth."""
    floats = [x for x in case.inputs if x.dtype in INEXACT]
    return (
        any(x.dtype in INEXACT and np.isfinite(x).all() for x in case.expected)
        and floats
        and all(np.isfinite(x).all() and x.all() for x in floats)
        and case.op not in ("StopGradient", "RandomShuffle", "Floor", "Ceil", "Round", "Rint")
        and case.attributes.get("DstT") != "float32"
    )


def noise(spec, chance):
    numbers = chance.standard_normal((*spec.shape, 2)) @ [1, 1j]
    return np.asarray(numbers if spec.dtype.kind == "c" else numbers.real, spec.dtype)


def inner_product(xs, ys):
    return sum(np.vdot(x, y).real for x, y in zip(xs, ys, strict=True))


@pytest.mark.parametrize("case", list(map(in_double_precision, filter(is_smooth, CASES))), ids=str)
def test_gradient_agrees_with_finite_differences(case):
    chance, step = np.random.default_rng(0), 1e-6
    graph = graph_of(case)
    forward = lower(graph, *case.inputs)
    specs = forward.optimized.output_specs
    outputs = [i for i, spec in enumerate(specs) if spec.dtype in INEXACT]
    cotangents = [noise(specs[i], chance) for i in outputs]
    watched = [i for i, x in enumerate(case.inputs) if x.dtype in INEXACT]
    backward = graphs.vjp(graph, outputs, watched)
    found = dict(zip(backward.inputs, run(backward.graph, *case.inputs, *cotangents), strict=True))

    def loss(position, change):
        inputs = [np.asarray(x + change) if i == position else x for i, x in enumerate(case.inputs)]
        results = execute(forward, *inputs)
        return inner_product(cotangents, [results[i] for i in outputs])

    for position in watched:
        direction = noise(graph.parameter_specs[position], chance)
        slope = (loss(position, step * direction) - loss(position, -step * direction)) / (2 * step)
        claimed = inner_product([found[position]], [direction]) if position in found else 0
        assert claimed == pytest.approx(slope, rel=1e-5, abs=1e-6)


def test_complex_gradients_follow_tensorflow():
    backward = graphs.vjp(trace(lambda t, z: t.Square(z), TensorSpec(None, Z.dtype)), [0], [0])
    np.testing.assert_allclose(run(backward.graph, Z, np.ones_like(Z))[0], 2 * Z.conj(), rtol=1e-6)


def test_unconnected_inputs_are_told_apart():
    inner = trace(lambda t, a, b: t.op("IdentityN", a, b), ANY, ANY)

    def body(t, used, stopped, zeroed, measured, rounded, other):
        used, other = t.add_call(inner, [used, other])
        size = t.Cast(t.Size(measured), DstT="float32")
        whole = t.Cast(t.Cast(rounded, DstT="int32"), DstT="float32")
        terms = t.AddN(t.StopGradient(stopped), t.ZerosLike(zeroed), size, whole)
        return [t.Mul(used, t.AddV2(terms, t.StopGradient(used))), other]

    graph = trace(body, *[SCALAR] * 6)
    assert (graph.connected([0]), graph.connected([1]), graph.connected([])) == ((0,), (5,), ())
    backward = graphs.vjp(graph, [0], range(6))
    assert backward.inputs == (0,)
    assert run(backward.graph, *[THREE] * 6, ONE) == [3 + 0 + 1 + 3 + 3]


def test_bad_requests():
    graph = trace(lambda t, x: [t.Exp(x), t.Shape(x)], ANY)
    for outputs, inputs in [([2], [0]), ([0, 0], [0]), ([0], [-1]), ([1], [0])]:
        with pytest.raises(InvalidArgument, match="gradient"):
            graphs.vjp(graph, outputs, inputs)
    with pytest.raises(InvalidArgument, match=r"cotangent of output 0 must fit float32\[2,3\]"):
        run(graphs.vjp(graph, [0], [0]).graph, X, ROW)


def test_gradients_keep_static_operands_and_checks():
    integers = TensorSpec(None, "int32")
    graph = trace(lambda t, x, i, axis: t.GatherV2(x, i, axis), ANY, integers, integers)
    backward = graphs.vjp(graph, [0], [0]).graph
    assert backward.static_parameters == (2,)
    assert run(backward, X, i32(1), i32(0), ROW)[0].tolist() == [[0, 0, 0], ROW.tolist()]
    with pytest.raises(InvalidArgument, match="is not in"):
        run(backward, X, i32(2), i32(0), ROW)


def dropout(t, x):
    return t.Mul(x, t.RandomUniform(t.Shape(x), dtype="float32"))


def test_a_gradient_replays_the_forward_draws():
    graph, ones = trace(dropout, ANY), np.ones(8, np.float32)
    state = graphs.RandomStreams().take(graph.draws)
    (mask,) = run(graph, ones, state=state)
    (gradient,) = run(graphs.vjp(graph, [0], [0]).graph, ones, ones, state=state)
    np.testing.assert_array_equal(gradient, mask)


@pytest.mark.parametrize("inline", [True, False])
def test_a_gradient_inside_a_trace_replays_its_node(inline):
    inner = trace(dropout, ANY)

    def body(t, x):
        (first,), (second,) = t.add_call(inner, [x]), t.add_call(inner, [x])
        return [first, second, *t.add_gradient(1, {0: x}, [0])]

    graph = trace(body, ANY, function_optimization=inline)
    first, second, gradient = run(graph, np.ones(8, np.float32))
    assert len(graph.draws) == 2
    assert gradient.tolist() == second.tolist() != first.tolist()


def test_higher_derivatives():
    graph = trace(lambda t, x: t.Pow(x, t.Const(value=4.0)), SCALAR)
    for order, expected in enumerate([4 * 27, 12 * 9, 24 * 3], 1):
        graph = graphs.vjp(graph, [0], [0]).graph
        assert run(graph, THREE, *[ONE] * order) == [pytest.approx(expected)]


def test_nested_tapes_inside_a_trace():
    def body(t, x, n):
        one = t.OnesLike(x)
        t.Sin(x)
        (slope,) = t.add_gradient(t.node_count - 1, {0: one}, [0])
        (curvature,) = t.add_gradient(t.node_count - 1, {0: one}, [0])
        t.Fill(n, x)
        assert t.add_gradient(t.node_count - 1, {0: one}, [0]) == (None,)
        return [slope, curvature]

    graph = trace(body, SCALAR, TensorSpec([0], "int32"))
    assert run(graph, ONE, i32([])) == [pytest.approx(np.cos(1)), pytest.approx(-np.sin(1))]


def test_a_constant_argument_keeps_its_gradient():
    inner = trace(lambda t, x: t.Mul(x, x), SCALAR)

    def body(t):
        t.add_call(inner, [t.Const(value=3.0)])
        return t.add_gradient(1, {0: t.Const(value=1.0)}, [0])

    assert run(trace(body, pin_to_host_optimization=True)) == [6]
