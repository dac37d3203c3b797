"""Every op's values and refusals, from the shared table."""

import re

import numpy as np
import pytest

from graphs.running import graph_of, lower, run_case, spec_of, text
from op_cases import CASES, REFUSALS, assert_matches, case_of
from outboard_proto.errors import InvalidArgument
from outboard_server import ops


def forms(case):
    """The case, and again with its static operands as tensors if it has any."""
    other = case.as_inputs(ops.SIGNATURES[case.op])
    return [case] if len(other.inputs) == len(case.inputs) else [case, other]


def test_every_op_has_a_case():
    assert {case.op for case in CASES} == set(ops.SIGNATURES)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_match_numpy(case):
    for form in forms(case):
        results = run_case(form)
        if ops.SIGNATURES[case.op].family == "Random":
            assert list(map(spec_of, results)) == list(map(spec_of, case.expected))
        else:
            assert_matches(results, case.expected)


@pytest.mark.parametrize("case", REFUSALS, ids=str)
def test_refusals_name_the_op_and_the_values(case):
    for form in forms(case):
        with pytest.raises(InvalidArgument, match=f"^{case.op}\\b.*{case.refusal}"):
            run_case(form)


def test_the_host_computes_the_same_values():
    evaluated = set()
    for case in CASES:
        op = ops.bind(case.op, case.attributes, len(case.inputs))
        values = [fact.value for fact in op.infer([ops.Fact.of(x) for x in case.inputs])]
        if values and values[0] is not None:
            assert_matches(values, case.expected)
            evaluated.add(case.op)
    assert {"Shape", "Prod", "StridedSlice", "Pack", "FloorDiv", "Cast", "Range"} <= evaluated


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_op_lowers_for_accelerators_without_calling_the_host(platform):
    for case in {case.op: case for case in CASES}.values():
        module = text(lower(graph_of(case), *case.inputs, platform=platform))
        assert not re.search(r"custom_call @\w*callback", module)
        if case.op in ("MatMul", "BatchMatMulV2", "Einsum", "Conv2D") and len(case.inputs) == 2:
            assert "HIGHEST" in module


def test_a_large_constant_is_part_of_the_module():
    value = np.random.default_rng(0).standard_normal((300, 300))
    case = case_of("Const", [], value=value)
    np.testing.assert_array_equal(run_case(case)[0], value)
