"""Each optimizer option has an effect, in the optimized graph or in XLA's compiled program."""

import dataclasses

import numpy as np
import pytest

from graphs.running import compile_program, execute, graph_of, lower, run, text, trace
from op_cases import CASES, CUBE, ODD, ROW, X, assert_matches
from outboard_proto.errors import InvalidArgument
from outboard_proto.shapes import TensorSpec
from outboard_server import graphs, ops

ANY = TensorSpec(None)


def on_and_off(option, body, *arrays):
    """The programs with an option on and off, whose results must agree."""
    specs = [ANY] * len(arrays)
    programs = [lower(trace(body, *specs, **{option: on}), *arrays) for on in (True, False)]
    assert_matches(*(execute(program, *arrays) for program in programs))
    return programs


def compiled_count(program, instruction):
    return compile_program(program).hlo_modules()[0].to_string().count(f" {instruction}(")


def names(program):
    return [getattr(node.action, "name", "call") for node in program.optimized.nodes]


def test_defaults_and_unknown_options():
    options = dataclasses.asdict(graphs.Options())
    off = {"debug_stripper", "pin_to_host_optimization", "auto_mixed_precision"}
    assert {name for name, on in options.items() if not on} == off
    for bad in ({"folding": True}, {"constant_folding": 1}):
        with pytest.raises(InvalidArgument, match="true or false: function_optimization, "):
            graphs.Options.parse(bad)


def test_function_optimization():
    inner = trace(lambda t, x: t.Exp(x), ANY)
    on, off = on_and_off("function_optimization", lambda t, x: t.add_call(inner, [x]), X)
    assert (names(on), names(off)) == (["Exp"], ["call"])
    assert ("call @function" in text(on), "call @function" in text(off)) == (False, True)
    assert str(off.optimized).splitlines() == [
        "function f0(%0: float32[2,3]):",
        "  %1: float32[2,3] = Call{f1}(%0)",
        "  return %1",
        "function f1(%0: float32[2,3]):",
        "  %1: float32[2,3] = Exp(%0)",
        "  return %1",
    ]


def test_common_subgraph_elimination():
    programs = on_and_off("common_subgraph_elimination", lambda t, x: t.Mul(t.Sin(x), t.Sin(x)), X)
    assert [compiled_count(program, "sine") for program in programs] == [1, 2]


def test_arithmetic_optimization():
    programs = on_and_off("arithmetic_optimization", lambda t, x: t.Div(x, t.Const(value=4.0)), X)
    assert [compiled_count(program, "divide") for program in programs] == [0, 1]


def test_constant_folding():
    def body(t, x):
        return t.Mul(x, t.Atan2(t.Const(value=ROW), t.Const(value=X[0])))

    programs = on_and_off("constant_folding", body, X)
    assert [compiled_count(program, "atan2") for program in programs] == [0, 1]


def test_shape_optimization():
    def body(t, x):
        return [t.Size(t.Exp(x)), t.Reshape(x, t.Shape(x))]

    on, off = on_and_off("shape_optimization", body, X)
    assert (names(on), names(off)) == (["Const"], ["Exp", "Size", "Reshape"])


def test_pin_to_host_optimization():
    def body(t, x):
        return t.Mul(x, t.Cast(t.Prod(t.Shape(x)), DstT="float32"))

    on, off = on_and_off("pin_to_host_optimization", body, X)
    assert (names(on), names(off)) == (["Const", "Cast", "Mul"], ["Const", "Prod", "Cast", "Mul"])


def test_debug_stripper_reaches_into_calls():
    def checked(t, x):
        t.op("Assert", t.Const(value=False))
        return t.CheckNumerics(x, message="x")

    def calling(graph, **options):
        return trace(lambda t, x: t.add_call(graph, [x]), ANY, **options)

    plain, stripped = trace(checked, ANY), trace(checked, ANY, debug_stripper=True)
    with pytest.raises(InvalidArgument, match="assertion failed"):
        run(calling(plain), ODD)
    for graph in (stripped, calling(stripped), calling(plain, debug_stripper=True)):
        assert lower(graph, ODD).reports == ()
        np.testing.assert_array_equal(run(graph, ODD)[0], ODD)


def test_auto_mixed_precision():
    def body(t, x):
        return [t.MatMul(x, x), t.Sum(x), t.Exp(x), t.Pow(x, x)]

    x = np.full((2, 2), 1.001, np.float32)
    mixed, plain = (run(trace(body, ANY, auto_mixed_precision=on), x) for on in (True, False))
    assert mixed[0].dtype == np.float32
    assert mixed[0][0, 0] == 2 != plain[0][0, 0]
    for a, b in zip(mixed[1:], plain[1:], strict=True):
        np.testing.assert_array_equal(a, b)


def test_mixed_precision_covers_convolutions_and_their_gradients():
    def body(t, image, kernel):
        return t.Conv2D(image, kernel, strides=[1] * 4, padding="VALID")

    graph = trace(body, ANY, ANY, auto_mixed_precision=True)
    one = np.full((1, 1, 1, 1), 1.001, np.float32)
    assert run(graph, one, one)[0] == 1
    assert run(graphs.vjp(graph, [0], [0]).graph, one, one, one)[0] == 1


def test_unused_nodes_go_but_random_ones_stay():
    def body(t, x):
        t.Exp(x)
        t.RandomUniform(dtype="float32")
        return x

    assert names(lower(trace(body, ANY), X)) == ["RandomUniform"]


def test_a_graph_can_be_optimized_for_partial_shapes():
    graph = trace(lambda t, x: [t.Rank(x), t.Shape(x)], TensorSpec([None, 3, 4]))
    optimized = graphs.optimize(graph)
    assert [node.action.name for node in optimized.nodes] == ["Const", "Shape"]
    assert_matches(run(optimized, CUBE), run(graph, CUBE))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_op_survives_with_every_optimization_off(case):
    graph = graph_of(case, dict.fromkeys(dataclasses.asdict(graphs.Options()), False))
    results = run(graph, *case.inputs)
    if ops.SIGNATURES[case.op].family != "Random":
        assert_matches(results, case.expected)
