"""Tracing: inference node by node, calls, static parameters and limits."""

import numpy as np
import pytest

from graphs.running import Trace, lower, run, text, trace
from op_cases import CUBE, X, i32, strided
from outboard_proto.errors import InvalidArgument, ResourceExhausted
from outboard_proto.shapes import TensorSpec
from outboard_server import graphs, ops

ANY, ROWS, SCALAR = TensorSpec(None), TensorSpec([None, 3]), TensorSpec([])


def test_a_graph_serves_every_signature_that_fits():
    graph = trace(lambda t, x: t.MatMul(x, t.Const(value=CUBE[0])), ROWS)
    assert graph.output_specs == (TensorSpec([None, 4]),)
    for x in (X, X[:1]):
        np.testing.assert_allclose(run(graph, x)[0], x @ CUBE[0], rtol=1e-5)
    with pytest.raises(InvalidArgument, match=r"argument 0 must fit float32\[\?,3\], but is"):
        run(graph, X.T)
    with pytest.raises(InvalidArgument, match="takes 1 arguments, not 2"):
        run(graph, X, X)


def test_no_parameters_no_outputs_and_unused_parameters():
    assert run(trace(lambda t: t.Const(value=3)))[0] == 3
    assert run(trace(lambda t, x: [], ANY), X) == []
    first, second = run(trace(lambda t, unused, y: [y, y], ANY, ANY), CUBE, X)
    assert (first == X).all() and (second == X).all()


def test_one_eager_op_is_a_graph():
    specs = [TensorSpec([2, 3]), TensorSpec([], "int32")]
    graph = graphs.single_op(ops.bind("Sum", {}, 2), specs)
    assert graph.static_parameters == (1,)
    assert run(graph, X, i32(0))[0].shape == (3,)


def test_partly_known_shapes_flow_through_values():
    def flatten(t, x, like):
        shape = t.Shape(like)
        batch = t.StridedSlice(shape, **strided([0]))
        rest = t.Prod(t.StridedSlice(shape, **strided([slice(1, None)])))
        return [t.Reshape(x, shape), t.Reshape(x, t.Pack(batch, rest))]

    graph = trace(flatten, ANY, TensorSpec([None, 3, 4]))
    assert [spec.shape for spec in graph.output_specs] == [(None, 3, 4), (None, 12)]
    assert graph.static_parameters == ()
    assert [x.shape for x in run(graph, CUBE.ravel(), CUBE)] == [(2, 3, 4), (2, 12)]


def test_static_parameters_are_found_through_calls():
    count = TensorSpec([], "int32")
    inner = trace(lambda t, n, x: [t.Fill(t.Pack(n), x), t.AddV2(n, n)], count, SCALAR)

    def outer(t, x, n, m):
        filled, doubled = t.add_call(inner, [t.Mul(n, n), x])
        return [t.Tile(filled, t.Pack(doubled)), t.Neg(m)]

    graph = trace(outer, SCALAR, count, count)
    assert graph.static_parameters == (1,)
    assert run(graph, X[0, 0], i32(2), i32(5))[0].shape == (32,)


def test_a_static_operand_that_needs_the_device_is_refused():
    graph = trace(lambda t, x: t.TopKV2(x, t.ArgMax(x)), TensorSpec([3]))
    with pytest.raises(InvalidArgument, match=r"TopKV2: k decides shapes.*pass it in"):
        run(graph, X[0])


def test_large_static_arguments_are_refused_before_they_are_fetched():
    graph = trace(lambda t, x: t.Fill(t.Pack(t.Sum(x)), t.Const(value=0)), TensorSpec(None, int))
    with pytest.raises(InvalidArgument, match="argument 0 decides shapes"):
        graphs.check_arguments(graph, [TensorSpec([10**9], int)])


def test_set_shape_informs_later_nodes_and_is_checked():
    t = Trace()
    y = t.Neg(t.add_parameter(ANY))
    t.set_shape(y, [2, None])
    assert t.set_shape(y, [None, 3]).shape == t.spec(t.Exp(y)).shape == (2, 3)
    with pytest.raises(InvalidArgument, match="set_shape"):
        t.set_shape(y, [4, 3])
    with pytest.raises(InvalidArgument, match=r"set_shape: tensor %1 must fit float32\[2,3\]"):
        run(t.finish([y]), CUBE)


def test_a_refused_node_changes_nothing():
    t = Trace()
    x = t.add_parameter(ROWS)
    before = t.finish([x])
    for bad in (
        lambda: t.Sum(x, axis=2),
        lambda: t.Neg(7),
        lambda: t.Neg(-1),
        lambda: t.finish([1]),
    ):
        with pytest.raises(InvalidArgument):
            bad()
    assert (t.finish([x]), t.size) == (before, 0)


def test_graphs_are_equal_by_content():
    def scaled(factor, spec=ROWS, **options):
        return trace(lambda t, x: t.Mul(x, t.Const(value=factor)), spec, **options)

    different = [scaled(2.0), scaled(3.0), scaled(2.0, ANY), scaled(2.0, debug_stripper=True)]
    assert len({*different, scaled(2.0)}) == 4


def wrapped(graph, times=1, **options):
    def body(t, x):
        for _ in range(times):
            (x,) = t.add_call(graph, [x])
        return x

    return trace(body, SCALAR, **options)


@pytest.mark.parametrize("inline", [True, False])
def test_nesting_works_up_to_its_limit(inline):
    graph = trace(lambda t, x: t.Square(x), SCALAR)
    for _ in range(graphs.MAX_DEPTH - 1):
        graph = wrapped(graph, function_optimization=inline)
    backward = graphs.vjp(graph, [0], [0]).graph
    assert run(backward, np.float32(3), np.float32(1)) == [6]
    with pytest.raises(ResourceExhausted, match="at most 16 levels"):
        wrapped(wrapped(graph))


def test_calls_cannot_multiply_past_the_size_limit():
    graph = trace(lambda t, x: t.Neg(x), SCALAR)
    heavy = trace(lambda t, x: [x, t.Const(value=np.zeros(2**21))][:1], SCALAR)
    with pytest.raises(ResourceExhausted, match="at most 100000 nodes"):
        wrapped(wrapped(wrapped(heavy, 3), 3), 3)
    assert wrapped(wrapped(graph, 10), 10).size == 10 * (1 + 10 * 2)


def test_a_long_chain_needs_no_recursion():
    def chain(t, x):
        for _ in range(1501):
            x = t.Neg(x)
        return x

    assert text(lower(trace(chain, SCALAR), np.float32(1))).count("stablehlo.negate") == 1501
