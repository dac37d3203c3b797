"""Random ops and run-time checks inside programs."""

import numpy as np
import pytest

from graphs.running import execute, lower, run, trace
from op_cases import ODD, ROW, X, f32, i32
from outboard_proto.errors import InvalidArgument, ResourceExhausted
from outboard_proto.shapes import TensorSpec
from outboard_server import graphs
from outboard_server.graphs import randomness

ANY, INTEGERS = TensorSpec(None), TensorSpec(None, "int32")


def uniform(t, seed=1):
    return t.RandomUniform(shape=[4], dtype="float32", seed=seed)


def draw(graph, streams):
    return [x.tolist() for x in run(graph, state=streams.take(graph.draws))]


@pytest.mark.parametrize("inline", [True, False])
def test_a_seed_fixes_one_sequence_for_ops_and_functions(inline):
    one, streams = trace(uniform), graphs.RandomStreams()
    sequence = [draw(one, streams)[0] for _ in range(3)]
    assert len(set(map(tuple, sequence))) == 3
    three = trace(
        lambda t: [uniform(t), *t.add_call(one, []), *t.add_call(one, [])],
        function_optimization=inline,
    )
    assert draw(three, graphs.RandomStreams()) == sequence


def test_seeds_share_a_program_but_not_their_numbers():
    first, second, unseeded = (trace(lambda t, seed=seed: uniform(t, seed)) for seed in (1, 2, 0))
    assert len({lower(graph).module for graph in (first, second)}) == 1
    results = [draw(g, graphs.RandomStreams())[0] for g in (first, second, unseeded, unseeded)]
    assert len(set(map(tuple, results))) == 4


def test_a_session_has_a_bounded_number_of_seeds(monkeypatch):
    monkeypatch.setattr(randomness, "MAX_SEEDS", 2)
    streams = graphs.RandomStreams()
    streams.take([(1, 0)])
    with pytest.raises(ResourceExhausted, match="2 different seeds"):
        streams.take([(2, 0)])
    assert streams.take([(1, 0), (0, 0)]).shape == (2, 2)


def test_distributions():
    how = {"shape": [20_000], "dtype": "float32", "seed": 1}
    with np.errstate(divide="ignore"):
        logits = np.log(f32([[0, 0.25, 0, 0.75, 0]]))

    def body(t):
        return [
            t.RandomUniform(**how),
            t.RandomStandardNormal(**how),
            t.TruncatedNormal(**how),
            t.RandomUniformInt(t.Const(value=-2), t.Const(value=3), shape=[200], seed=1),
            t.RandomShuffle(t.Const(value=np.arange(50)), seed=1),
            t.Multinomial(t.Const(value=logits), num_samples=20_000, seed=1),
        ]

    flat, normal, truncated, integers, shuffled, classes = run(trace(body))
    moments = [(x.mean(), x.std()) for x in (flat, normal, truncated)]
    np.testing.assert_allclose(moments, [(0.5, 12**-0.5), (0, 1), (0, 0.8796)], atol=0.02)
    assert 0 <= flat.min() < flat.max() < 1 < abs(truncated).max() < 2 < normal.max()
    assert set(integers) == {-2, -1, 0, 1, 2}
    assert sorted(shuffled) == list(range(50)) != list(shuffled)
    assert set(classes[0]) == {1, 3}
    assert (classes == 3).mean() == pytest.approx(0.75, abs=0.02)


def test_only_programs_with_checks_have_flags():
    def divide(t, x):
        return t.FloorDiv(x, x)

    assert lower(trace(divide, ANY), X).reports == ()
    assert [each.nbytes for each in lower(trace(divide, INTEGERS), i32([1])).reports] == [1]


@pytest.mark.parametrize("inline", [True, False])
def test_the_first_failed_check_is_reported_even_if_its_result_is_unused(inline):
    inner = trace(lambda t, x, i: t.GatherV2(x, i), ANY, INTEGERS)

    def body(t, x, i, y):
        t.add_call(inner, [x, i])
        t.CheckNumerics(y, message="y")
        return x

    graph = trace(body, ANY, INTEGERS, ANY, function_optimization=inline)
    program = lower(graph, ROW, i32(0), ODD[:3])
    assert execute(program, ROW, i32(2), ROW)[0].tolist() == ROW.tolist()
    with pytest.raises(InvalidArgument, match=r"^GatherV2: indices\[\] = 3 is not in \[0, 3\)"):
        execute(program, ROW, i32(3), ODD[:3])
    with pytest.raises(InvalidArgument, match=r"^CheckNumerics: 'y': the tensor had Inf values"):
        execute(program, ROW, i32(2), ODD[1:4])


def test_a_check_of_constants_is_not_folded_away():
    def body(t):
        return t.FloorDiv(t.Const(value=1), t.Const(value=0))

    with pytest.raises(InvalidArgument, match="division by zero"):
        run(trace(body, pin_to_host_optimization=True))
