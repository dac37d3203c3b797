"""The catalog against `tf.raw_ops` on the CPU: signatures, values, shapes, refusals, gradients."""

import inspect
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

from graphs.running import graph_of, run, run_case, spec_of
from op_cases import CASES, REFUSALS, assert_matches, case_of
from ops import variations
from outboard_proto.errors import InvalidArgument
from outboard_server import graphs, ops
from outboard_server.ops.dtype_sets import INEXACT

pytestmark = pytest.mark.tensorflow

OUR_OPS = {"Sort", "ArgSort", "EnsureShapeN"}
NAMES = [name for name in ops.SIGNATURES if name not in OUR_OPS]
OUR_ATTRIBUTES = {("Assert", "message")}
OUR_DEFAULTS = {"Tout", "dtype", "axis", "perm", "dimension", "shape"}
IMPLIED_OR_UNSUPPORTED = {"name", "grad_a", "grad_b", "grad_x", "grad_y", "bad_indices_policy"}

# Keyed by their titles in docs/ops.md. Each says whether it explains the two outcomes of a case.
DIFFERENCES = {
    "Dtypes": lambda case, ours, theirs: (
        isinstance(ours, list)
        and re.search("Could not find device|allowed values|type is not supported", str(theirs))
    ),
    "Empty tensors": lambda case, ours, theirs: (
        (case.op == "Unpack" and case.attributes["num"] == 0)
        or (_is_empty(ours) and "empty" in str(theirs))
        or (_is_empty(theirs) and case.op == "GatherV2" and "is not in" in str(ours))
        or (_is_empty(ours) and case.op == "DepthwiseConv2dNative")
    ),
    "Windows": lambda case, ours, theirs: re.search("needs (4|8)|must be 1 for", str(ours)),
    "Ranks": lambda case, ours, theirs: (
        ("Scatter" in case.op and "indices must have rank 2" in str(ours))
        or (case.op == "Fill" and case.inputs[0].shape == (1,))
    ),
    "Einsum labels": lambda case, ours, theirs: "the result's label" in str(ours),
    "Precision": lambda case, ours, theirs: (
        case.op == "Mean" and case.inputs[0].dtype == np.float16 and np.isinf(theirs).any()
    ),
}
MORE_GRADIENTS = {"PadV2": {1}, "OneHot": {1, 2}, "LinSpace": {0, 1}}


def _is_empty(outcome):
    return isinstance(outcome, list) and not any(x.size for x in outcome)


@pytest.fixture(scope="module")
def tf():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("tensorflow")


def raw_op(tf, case, tensors):
    """Call the op. Static operands that only Outboard can leave out are spelled out."""
    signature, given = ops.SIGNATURES[case.op], list(tensors)
    arguments = dict(case.attributes)
    for entry in signature.inputs:
        if entry.static and entry.name in arguments:
            value = arguments[entry.name]
            arguments[entry.name] = tf.constant(value, getattr(value, "dtype", np.int32))
        elif entry.is_list:
            arguments[entry.name], given = given, []
        elif given:
            arguments[entry.name] = given.pop(0)
        else:
            axes = list(range(case.inputs[0].ndim))
            arguments[entry.name] = tf.constant(axes[::-1], np.int32)
    if case.op == "Const":
        value = arguments["value"]
        arguments = {"value": tf.make_tensor_proto(value), "dtype": value.dtype}
        return [tf.function(lambda: tf.raw_ops.Const(**arguments), autograph=False)()]
    if case.op == "EnsureShape":
        arguments["shape"] = tf.TensorShape(arguments["shape"])
    if case.op in ("Real", "Imag", "ComplexAbs"):
        arguments["Tout"] = case.inputs[0].real.dtype
    if case.op == "Complex":
        arguments["Tout"] = np.result_type(case.inputs[0], np.complex64)
    results = getattr(tf.raw_ops, case.op)(**arguments)
    return (
        [] if results is None else list(results) if isinstance(results, list | tuple) else [results]
    )


def outcomes(tf, case):
    """Each side's results, or its error."""
    try:
        ours = run_case(case)
    except InvalidArgument as error:
        ours = error
    try:
        theirs = [np.asarray(x.numpy()) for x in raw_op(tf, case, map(tf.constant, case.inputs))]
    except (tf.errors.OpError, ValueError) as error:
        theirs = error
    return ours, theirs


def compare(case, ours, theirs):
    assert isinstance(ours, Exception) == isinstance(theirs, Exception), "only one side refuses"
    if isinstance(ours, list) and ops.SIGNATURES[case.op].family == "Random":
        assert list(map(spec_of, ours)) == list(map(spec_of, theirs))
    elif isinstance(ours, list):
        assert_matches(ours, theirs)


def attribute_form(case):
    signature = ops.SIGNATURES[case.op]
    slots = ops.bind(case.op, case.attributes, len(case.inputs)).slots
    pairs = list(zip(slots, case.inputs, strict=True))
    statics = {slot.name: x for slot, x in pairs if slot.static}
    return case_of(
        signature.name, [x for slot, x in pairs if not slot.static], **case.attributes, **statics
    )


def unexplained(tf, cases):
    for case in cases:
        ours, theirs = outcomes(tf, case)
        try:
            compare(case, ours, theirs)
        except AssertionError:
            if not any(explains(case, ours, theirs) for explains in DIFFERENCES.values()):
                yield f"{case} {case.attributes}: {_brief(ours)} | {_brief(theirs)}"


@pytest.mark.parametrize("name", NAMES)
def test_values_shapes_and_refusals_differ_only_as_documented(tf, name):
    count = 4 if ops.SIGNATURES[name].family == "Elementwise, one input" else 100
    cases = [case for case in CASES + REFUSALS if case.op == name]
    cases += [*map(attribute_form, variations.of_dtypes(name)), *variations.of_shapes(name, count)]
    found = list(unexplained(tf, cases))
    assert not found, "\n".join(found)


def _brief(outcome):
    if isinstance(outcome, Exception):
        return str(outcome).split("}} ")[-1].split("): ")[-1].splitlines()[0][:110]
    return [f"{spec_of(x)}={x.ravel()[:4]}" for x in outcome]


def test_each_difference_is_documented():
    manual = (Path(__file__).parents[2] / "docs/ops.md").read_text()
    assert [title for title in DIFFERENCES if f"| {title} |" not in manual] == []


@pytest.mark.parametrize("name", NAMES)
def test_names_and_defaults(tf, name):
    signature = ops.SIGNATURES[name]
    theirs = inspect.signature(getattr(tf.raw_ops, name)).parameters
    inputs = [entry.name for entry in signature.inputs]
    assert inputs == list(theirs)[: len(inputs)]
    attributes = {a.name: a for a in signature.attributes if (name, a.name) not in OUR_ATTRIBUTES}
    assert {*inputs, *attributes} == set(theirs) - IMPLIED_OR_UNSUPPORTED
    for attribute in attributes.values():
        default = theirs[attribute.name].default
        if default is inspect.Parameter.empty:
            assert attribute.required or attribute.name in OUR_DEFAULTS
        elif attribute.name != "Tout":
            assert attribute.default == attribute.freeze(getattr(default, "name", default))


def test_sorting(tf):
    for case in (case for case in CASES if case.op in ("Sort", "ArgSort")):
        function = tf.sort if case.op == "Sort" else tf.argsort
        assert_matches(run_case(case), [function(*case.inputs, **case.attributes).numpy()])


KINKS = [
    case_of(op, [np.float32([-1, 0, 1, 6]), *map(np.float32, others)])
    for op, *others in [
        ("Abs",),
        ("Relu",),
        ("Relu6",),
        ("LeakyRelu",),
        ("Maximum", 0),
        ("Minimum", 0),
        ("Xlogy", 2),
    ]
]


def is_differentiable(case):
    floats = [x for x in case.inputs if x.dtype in INEXACT]
    # TensorFlow's formula for this gradient holds for real numbers only.
    inexact_there = case.op == "SquaredDifference" and case.inputs[0].dtype.kind == "c"
    return (
        case.op not in OUR_OPS
        and not inexact_there
        and floats
        and all(np.isfinite(x).all() for x in floats)
        and any(x.dtype in INEXACT for x in case.expected[:1])
    )


@pytest.mark.parametrize("case", [*filter(is_differentiable, CASES), *KINKS], ids=str)
def test_gradients(tf, case):
    graph = graph_of(case)
    watched = [i for i, x in enumerate(case.inputs) if x.dtype in INEXACT]
    spec = graph.output_specs[0]
    seed = np.random.default_rng(0).standard_normal((*spec.shape, 2)) @ [1, 1j]
    seed = np.asarray(seed if spec.dtype.kind == "c" else seed.real, spec.dtype)
    tensors = list(map(tf.constant, case.inputs))
    try:
        with tf.GradientTape() as tape:
            tape.watch([tensors[i] for i in watched])
            result = raw_op(tf, case, tensors)[0]
        theirs = tape.gradient(result, [tensors[i] for i in watched], tf.constant(seed))
    except (LookupError, tf.errors.OpError):
        pytest.skip("TensorFlow has no gradient for it on the CPU")
    theirs = {i: g for i, g in zip(watched, theirs, strict=True) if g is not None}
    backward = graphs.vjp(graph, [0], watched)
    ours = dict(zip(backward.inputs, run(backward.graph, *case.inputs, seed), strict=True))
    assert ours.keys() == theirs.keys() | MORE_GRADIENTS.get(case.op, set())
    assert_matches(
        [ours[i] for i in theirs], [np.asarray(tf.convert_to_tensor(g)) for g in theirs.values()]
    )
