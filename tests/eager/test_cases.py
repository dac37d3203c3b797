"""The shared table of op cases, replayed through a session, with gradients through the tape."""

import numpy as np
import pytest

import outboard
from op_cases import CASES, REFUSALS, assert_matches
from outboard_server.ops import SIGNATURES


def sampled(cases, every):
    return [
        pytest.param(case, id=str(case), marks=[pytest.mark.slow] if number % every else [])
        for number, case in enumerate(cases)
    ]


def forms(case):
    other = case.as_inputs(SIGNATURES[case.op])
    return [case] if len(other.inputs) == len(case.inputs) else [case, other]


def start(s, case, tensors):
    result = s.run(case.op, *tensors, **case.attributes)
    return result if isinstance(result, list) else [] if result is None else [result]


def replay(s, case):
    results = start(s, case, map(s.tensor, case.inputs))
    specs = [(x.dtype, x.shape) for x in results]
    arrays = [x.numpy() for x in results]
    s.sync()
    assert specs == [(x.dtype, x.shape) for x in arrays]
    return arrays


def test_the_server_lists_every_op(s):
    assert list(s.ops) == list(SIGNATURES)
    assert repr(s.ops["MatMul"]) == (
        "MatMul(a, b, transpose_a: bool = False, transpose_b: bool = False) -> (product)"
    )
    assert s.ops["RandomUniform"].attributes["shape"].default == ()
    assert s.ops["EnsureShapeN"].attributes["shapes"].is_list


@pytest.mark.parametrize("case", sampled(CASES, 4))
def test_values_match_numpy(s, case):
    for form in forms(case):
        results = replay(s, form)
        if s.ops[case.op].family == "Random":
            assert [(x.dtype, x.shape) for x in results] == [
                (x.dtype, x.shape) for x in case.expected
            ]
        else:
            assert_matches(results, case.expected)


@pytest.mark.parametrize("case", sampled(REFUSALS, 2))
def test_refusals_name_the_op_and_the_values(s, case):
    for form in forms(case):
        with pytest.raises(outboard.InvalidArgument, match=f"^{case.op}\\b.*{case.refusal}"):
            replay(s, form)


def is_smooth(case):
    floats = [x for x in case.inputs if x.dtype.kind not in "biu"]
    return (
        case.op not in ("StopGradient", "RandomShuffle", "Floor", "Ceil", "Round", "Rint", "Cast")
        and any(x.dtype == np.float32 and np.isfinite(x).all() for x in case.expected)
        and floats
        and all(x.dtype == np.float32 and np.isfinite(x).all() and x.all() for x in floats)
    )


@pytest.mark.parametrize("case", sampled(filter(is_smooth, CASES), 10))
def test_gradients_agree_with_finite_differences(s, case):
    chance, step = np.random.default_rng(0), 1e-6
    arrays = [x.astype(float) if x.dtype.kind == "f" else x for x in case.inputs]
    inputs = list(map(s.tensor, arrays))
    with outboard.GradientTape() as tape:
        tape.watch(inputs)
        outputs = start(s, case, inputs)
    seeds = {i: chance.normal(size=y.shape) for i, y in enumerate(outputs) if y.dtype == float}
    gradients = tape.gradient([outputs[i] for i in seeds], inputs, list(seeds.values()))

    def loss(position, change):
        moved = [s.tensor(x + change if i == position else x) for i, x in enumerate(arrays)]
        results = start(s, case, moved)
        return sum(np.vdot(seed, results[i].numpy()) for i, seed in seeds.items())

    for position, (array, gradient) in enumerate(zip(arrays, gradients, strict=True)):
        if array.dtype != float:
            assert gradient is None
            continue
        direction = chance.normal(size=array.shape)
        slope = (loss(position, step * direction) - loss(position, -step * direction)) / (2 * step)
        claimed = 0 if gradient is None else np.vdot(gradient.numpy(), direction)
        assert claimed == pytest.approx(slope, rel=1e-5, abs=1e-6)
