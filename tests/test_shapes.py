"""Partial shapes, tensor specs and dtypes."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outboard_proto import dtypes, shapes
from outboard_proto.errors import InvalidArgument
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1 import tensor_pb2

# Few ranks and lengths, so that many of the merges succeed.
partial_shapes = st.none() | st.lists(st.sampled_from([None, None, 0, 2]), max_size=2).map(tuple)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
CONFLICT = "conflict"


def merged(a, b):
    try:
        return CONFLICT if CONFLICT in (a, b) else shapes.merge(a, b)
    except InvalidArgument:
        return CONFLICT


@seeded
@given(partial_shapes, partial_shapes)
def test_merging_is_commutative_and_succeeds_when_compatible(a, b):
    assert merged(a, b) == merged(b, a)
    assert (merged(a, b) != CONFLICT) == shapes.compatible(a, b)


@seeded
@given(partial_shapes, partial_shapes, partial_shapes)
def test_merging_is_associative(a, b, c):
    assert merged(merged(a, b), c) == merged(a, merged(b, c))


@seeded
@given(partial_shapes)
def test_a_shape_survives_merging_and_the_wire(shape):
    assert shapes.merge(shape, shape) == shapes.merge(shape, None) == shape
    sent = shapes.to_wire(shape).SerializeToString()
    assert shapes.from_wire(tensor_pb2.Shape.FromString(sent)) == shape


def test_merging_combines_lengths():
    assert shapes.merge((2, None), (None, 2)) == (2, 2)
    with pytest.raises(InvalidArgument, match=r"\[2,\?\] and \[3,\?\]"):
        shapes.merge((2, None), (3, None))
    with pytest.raises(InvalidArgument, match=r"2\^63"):
        shapes.merge((2**40, None), (None, 2**40))


def test_unknown_rank_scalar_and_unknown_length_are_three_things():
    parsed = [shapes.parse(given) for given in (None, [], [None], [-1])]
    assert parsed == [None, (), (None,), (None,)]
    assert list(map(shapes.describe, parsed[:3])) == ["<unknown>", "[]", "[?]"]
    assert list(map(shapes.is_known, parsed[:3])) == [False, True, False]


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([-2], "below -1"),
        ([1] * 65, "at most 64 axes"),
        ([2**32, 2**31], r"2\^63"),
        ([2**32, 0, 2**32], r"2\^63"),
        ([1.5], "list of integers"),
        (3, "list of integers"),
    ],
)
def test_bad_shapes_are_refused(lengths, message):
    with pytest.raises(InvalidArgument, match=message):
        shapes.parse(lengths)


def test_unknown_rank_with_lengths_is_refused():
    with pytest.raises(InvalidArgument, match="unknown rank"):
        shapes.from_wire(tensor_pb2.Shape(unknown_rank=True, lengths=[1]))


def test_specs():
    spec = TensorSpec([None, 3], "float32")
    assert (str(spec), spec) == ("float32[?,3]", TensorSpec((-1, 3), np.float32))
    assert TensorSpec.from_wire(spec.to_wire()) == spec
    assert spec.admits(TensorSpec([2, 3]))
    assert not spec.admits(TensorSpec([2, 3], "int32"))
    assert TensorSpec([2, 3], "int64").nbytes == 48
    with pytest.raises(InvalidArgument, match="must be known"):
        _ = spec.nbytes


@pytest.mark.parametrize("given", ["bool", np.int64, np.dtype(">f4"), "bfloat16", ml_dtypes.int4])
def test_dtypes_cross_the_wire_in_native_order(given):
    dtype = dtypes.parse(given)
    assert dtype.isnative
    assert dtypes.from_wire(dtypes.to_wire(dtype)) == dtype == dtypes.parse(dtypes.name(dtype))


@pytest.mark.parametrize("given", [None, "float33", str, object, "datetime64[s]", "f4,f4", 3])
def test_other_dtypes_are_refused(given):
    with pytest.raises(InvalidArgument, match="not a supported dtype"):
        dtypes.parse(given)


def test_unknown_dtype_numbers_are_refused():
    for number in (0, 999):
        with pytest.raises(InvalidArgument, match=f"{number} is not"):
            dtypes.from_wire(number)
