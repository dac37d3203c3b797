"""Shape rules agree with the lowerings, and stay true when lengths, ranks or values are hidden."""

import random

import jax
import numpy as np
import pytest

from graphs.running import run_case, spec_of
from op_cases import CASES
from ops import variations
from outboard_proto.errors import InvalidArgument
from outboard_proto.shapes import TensorSpec
from outboard_server import ops


def accepted(cases):
    """Each valid call with its static operands as tensors, its facts, and its results' facts."""
    for case in cases:
        try:
            case = case.as_inputs(ops.SIGNATURES[case.op]) if _has_attribute_form(case) else case
            op = ops.bind(case.op, case.attributes, len(case.inputs))
            facts = [ops.Fact.of(x) for x in case.inputs]
            yield case, op, facts, op.infer(facts)
        except InvalidArgument:
            continue


def _has_attribute_form(case):
    return any(e.static and e.name in case.attributes for e in ops.SIGNATURES[case.op].inputs)


def traced_specs(op, facts, results):
    op, kept = op.resolve(facts)
    specs = [fact.spec for fact in results]
    avals = [jax.ShapeDtypeStruct(facts[i].spec.shape, facts[i].spec.dtype) for i in kept]
    with jax.enable_x64(True):
        found = jax.eval_shape(lambda *xs: op.lower(xs, specs, jax.random.key(0))[0], *avals)
    return list(map(spec_of, found))


@pytest.mark.parametrize("name", ops.SIGNATURES)
def test_rule_agrees_with_eval_shape(name):
    count = 6 if ops.SIGNATURES[name].family.startswith("Elementwise") else 24
    cases = [*variations.of_dtypes(name), *variations.of_shapes(name, count)]
    checked = list(accepted(cases))
    assert checked
    for case, op, facts, results in checked:
        assert traced_specs(op, facts, results) == [fact.spec for fact in results], case


def hide(fact, chance):
    shape, dtype = fact.spec.shape, fact.spec.dtype
    match chance.randrange(5):
        case 0:
            return ops.Fact(TensorSpec(None, dtype))
        case 1:
            return ops.Fact(TensorSpec([chance.choice([None, n]) for n in shape], dtype))
        case 2:
            known = np.array([chance.random() < 0.5 for _ in fact.value.flat], bool).reshape(shape)
            return ops.Fact.of(np.where(known, fact.value, np.zeros_like(fact.value)), known)
    return fact


def assert_implies(whole, part, context):
    """Whatever `part` claims, `whole` says too."""
    assert whole.spec.admits(part.spec), context
    if part.elements is not None:
        elements, known = part.masked()
        np.testing.assert_array_equal(elements[known], whole.value[known], err_msg=str(context))


@pytest.mark.parametrize("name", ops.SIGNATURES)
def test_rule_holds_when_knowledge_is_hidden(name):
    chance = random.Random(name)
    table = [case for case in CASES if case.op == name]
    for case, op, facts, results in accepted([*table, *variations.of_shapes(name, 30)]):
        for _ in range(6):
            hidden = [hide(fact, chance) for fact in facts]
            for whole, part in zip(results, op.infer(hidden), strict=True):
                assert_implies(whole, part, (case, hidden))


@pytest.mark.slow
@pytest.mark.parametrize("name", ops.SIGNATURES)
def test_xla_runs_whatever_a_rule_accepts(name):
    for case, _, _, results in accepted(
        [*variations.of_dtypes(name), *variations.of_shapes(name, 20)]
    ):
        try:
            found = run_case(case)
        except InvalidArgument as error:
            assert (
                ops.definition.Trait.CHECKS
                in ops.bind(name, case.attributes, len(case.inputs)).traits
            ), error
        else:
            assert list(map(spec_of, found)) == [fact.spec for fact in results]


@pytest.mark.parametrize(
    ("name", "shapes", "attributes", "expected"),
    [
        ("AddV2", [(None, 1), (3, None)], {}, (3, None)),
        ("AddN", [(2, None), (None, 2), None], {}, (2, 2)),
        ("MatMul", [(None, 3), None], {}, (None, None)),
        ("Sum", [None], {}, ()),
        ("Sum", [(None, 3, 4)], {"axis": 1}, (None, 4)),
        ("Reshape", [(None, 6)], {"shape": [-1, 2, 3]}, (None, 2, 3)),
        ("ConcatV2", [(None, 2), (5, 3)], {"axis": 1}, (5, 5)),
        ("Squeeze", [(None, 1)], {}, None),
        ("Einsum", [None, (4, 5)], {"equation": "ij,jk->ik"}, (None, 5)),
        (
            "Conv2D",
            [(None, 8, None, 3), (3, 3, 3, 5)],
            {"strides": [1, 2, 2, 1], "padding": "SAME"},
            (None, 4, None, 5),
        ),
    ],
)
def test_rules_keep_what_is_known(name, shapes, attributes, expected):
    (result,) = ops.bind(name, attributes, len(shapes)).infer(
        [ops.Fact(TensorSpec(s)) for s in shapes]
    )
    assert result.spec.shape == expected
