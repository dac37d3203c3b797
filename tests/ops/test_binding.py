"""Attributes, input counts, static operands and cache keys."""

import numpy as np
import pytest

from outboard_proto.errors import InvalidArgument, NotFound
from outboard_proto.shapes import TensorSpec
from outboard_server import ops
from outboard_server.ops import Fact


def infer(name, *specs, **attributes):
    return ops.bind(name, attributes, len(specs)).infer([Fact(spec) for spec in specs])


@pytest.mark.parametrize(
    ("name", "attributes", "message"),
    [
        ("Pack", {"axes": 0}, "no attribute 'axes'; valid attributes: axis: int = 0"),
        ("Relu", {"alpha": 0.1}, "valid attributes: none"),
        ("Unpack", {}, "num is missing; valid attributes: num: int, axis: int = 0"),
        ("Reshape", {}, "shape is missing"),
        ("Pack", {"axis": 1.0}, "must be of type int, not 1.0; valid"),
        ("Pack", {"axis": True}, "must be of type int"),
        ("Pack", {"axis": 2**63}, "must fit 64 bits"),
        ("Sum", {"keep_dims": 1}, "must be of type bool"),
        ("Sum", {"axis": "0"}, r"must be of type list\(int\)"),
        ("Sum", {"axis": [0] * 5000}, "at most 4096 items"),
        ("LeakyRelu", {"alpha": "big"}, "must be of type float"),
        ("Cast", {"DstT": "float33"}, "not a supported dtype"),
        ("EnsureShape", {"shape": [-2]}, "below -1"),
        ("EnsureShape", {"shape": "23"}, "must be of type shape"),
        ("EnsureShapeN", {"shapes": [2, 3]}, r"must be of type list\(shape\)"),
        ("Pad", {"paddings": [[1], [1, 2]]}, "must be of type tensor"),
        ("Pad", {"paddings": np.zeros(2**25, bool)}, "pass it as an input"),
        ("Unpack", {"num": 10**9}, r"not in \[0, 4096\]"),
    ],
)
def test_bad_attributes(name, attributes, message):
    with pytest.raises(InvalidArgument, match=f"^{name}: .*{message}"):
        ops.bind(name, attributes, 1)


@pytest.mark.parametrize(
    ("name", "attributes", "count"),
    [
        ("MatMul", {}, 1),
        ("Relu", {}, 2),
        ("AddN", {}, 0),
        ("AddN", {}, 10**9),
        ("Sum", {"axis": 0}, 2),
    ],
)
def test_wrong_numbers_of_inputs(name, attributes, count):
    with pytest.raises(InvalidArgument, match=f"^{name}: .*inputs.*{count}"):
        ops.bind(name, attributes, count)


def test_an_unknown_op_suggests_others():
    with pytest.raises(NotFound, match="did you mean MatMul"):
        ops.bind("Matmul", {}, 2)


def test_static_operands_take_the_positions_that_attributes_leave():
    assert ops.bind("Sum", {}, 1).static_inputs == ()
    assert ops.bind("Sum", {}, 2).static_inputs == (1,)
    assert ops.bind("ConcatV2", {}, 4).static_inputs == (3,)
    assert ops.bind("ConcatV2", {"axis": 0}, 4).static_inputs == ()
    assert ops.bind("Split", {"num_split": 2}, 2).static_inputs == (0,)
    assert ops.bind("Slice", {"begin": [0]}, 2).static_inputs == (1,)


def test_bound_ops_are_equal_when_they_mean_the_same():
    def key(name, **attributes):
        return ops.bind(name, attributes, 0 if name == "Const" else 1)

    assert len({key("Sum", axis=1), key("Sum", keep_dims=False, axis=(np.int8(1),))}) == 1
    assert key("LeakyRelu", alpha=np.nan) == key("LeakyRelu", alpha=float("nan"))
    assert key("LeakyRelu", alpha=0.0) != key("LeakyRelu", alpha=-0.0)
    values = [np.zeros(2000), np.eye(1, 2000, 999)[0], np.zeros((1, 2000)), np.zeros(2000, int)]
    assert len({key("Const", value=value) for value in values * 2}) == 4
    assert len({key("EnsureShape", shape=shape) for shape in (None, [], [None], [-1])}) == 3


def test_a_tensor_attribute_is_a_snapshot():
    array = np.ones(2)
    op = ops.bind("Const", {"value": array}, 0)
    array[0] = 5
    assert op.infer([])[0].value.tolist() == [1, 1]


def test_an_omitted_shape_takes_its_default():
    assert infer("RandomUniform", dtype="float32")[0].spec == TensorSpec([])


def test_shape_ops_answer_from_specs():
    huge = TensorSpec([2**31, 2])
    assert ops.bind("Shape", {}, 1).specs_only
    assert infer("Shape", huge, out_type="int64")[0].value.tolist() == [2**31, 2]
    assert infer("Rank", TensorSpec([None, 2], "int4"))[0].value == 2
    assert infer("Size", TensorSpec([None, 2]))[0].value is None
    for name in ("Shape", "ShapeN", "Size"):
        with pytest.raises(InvalidArgument, match="too large for int32"):
            infer(name, huge)


def test_sizes_are_checked_before_anything_is_made():
    scalar, vector = TensorSpec([]), TensorSpec([2**20])
    with pytest.raises(InvalidArgument, match=r"2\^50 bytes"):
        infer("Fill", scalar, dims=[2**62])
    with pytest.raises(InvalidArgument, match=r"2\^63"):
        infer("Tile", vector, multiples=[2**62])
    with pytest.raises(InvalidArgument, match="too many"):
        infer("Range", start=0.0, limit=1e38, delta=1e-30)
    with pytest.raises(InvalidArgument, match="at most 64 axes"):
        infer("ExpandDims", TensorSpec([1] * 64), axis=0)
    with pytest.raises(InvalidArgument, match="at most 256 elements"):
        infer("Reshape", vector, TensorSpec([2**40], "int32"))


def test_text_in_attributes_stays_text_in_errors():
    with pytest.raises(InvalidArgument) as caught:
        infer("Einsum", TensorSpec([2]), equation="\x1b[2J\n")
    assert str(caught.value).isprintable()
