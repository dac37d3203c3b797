"""Calls of every op with NumPy's answers, and calls that must be refused. It needs no JAX.

Static operands appear among the attributes. `as_inputs` turns them into tensors.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Case:
    op: str
    inputs: tuple
    attributes: dict = field(default_factory=dict)
    expected: tuple | None = None
    """One array for each output. Of a random op's, only the shapes and dtypes count."""
    refusal: str | None = None
    """A pattern that the InvalidArgument matches."""

    def __str__(self):
        inputs = ",".join(f"{x.dtype}{list(x.shape)}" for x in self.inputs)
        return f"{self.op}({inputs})".replace(" ", "")

    def as_inputs(self, signature):
        """The same call, with each static operand given as a tensor in its position."""
        attributes, given, inputs = dict(self.attributes), list(self.inputs), []
        spare = len(given) - sum(not (e.static or e.is_list) for e in signature.inputs)
        for entry in signature.inputs:
            if not entry.static:
                inputs += [given.pop(0) for _ in range(spare if entry.is_list else 1)]
            elif entry.name in attributes:
                value = attributes.pop(entry.name)
                inputs.append(np.asarray(value, getattr(value, "dtype", np.int32)))
        return replace(self, inputs=tuple(inputs), attributes=attributes)


def assert_matches(actual, expected):
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    for x, y in zip(actual, expected, strict=True):
        if y.dtype.kind in "biu":
            np.testing.assert_array_equal(x, y)
        else:
            tolerance = {1: 0, 2: 2e-2}.get(y.dtype.itemsize, 2e-5)
            x, y = (z.astype(np.complex128 if y.dtype.kind == "c" else float) for z in (x, y))
            np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance)


CASES: list[Case] = []
REFUSALS: list[Case] = []


def case_of(op, inputs, /, **attributes):
    return Case(op, _arrays(inputs), attributes)


def case(op, inputs, expected, /, **attributes):
    """`expected` is an array, a list of them, or a function from the inputs to either."""
    expected = expected(*inputs) if callable(expected) else expected
    expected = expected if isinstance(expected, list) else [expected]
    CASES.append(Case(op, _arrays(inputs), attributes, _arrays(expected)))


def refused(op, inputs, pattern, /, **attributes):
    REFUSALS.append(Case(op, _arrays(inputs), attributes, refusal=pattern))


def _arrays(values):
    return tuple(map(np.asarray, values))


def f32(values):
    return np.asarray(values, np.float32)


def i32(values):
    return np.asarray(values, np.int32)


def normal(*shape):
    return f32(_rng.standard_normal(shape))


def between(low, high, *shape):
    return f32(_rng.uniform(low, high, shape))


def complexes(*shape):
    return normal(*shape) + 1j * normal(*shape)


def _each(function):
    return np.vectorize(function, otypes=[np.float32])


def _log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


X, Y, ROW, CUBE = normal(2, 3), normal(2, 3), normal(3), normal(2, 3, 4)
POSITIVE, UNIT = between(0.5, 3, 2, 3), between(-0.9, 0.9, 2, 3)
Z, W = complexes(2, 3), complexes(2, 3)
INTS, DIVISORS = i32([[7, -7, 0], [-9, 5, 12]]), i32([2, -3, 5])
BITS, OTHER_BITS = np.array([[True, False, True], [False, False, True]]), np.array([True] * 3)
ODD = f32([np.nan, np.inf, -np.inf, 0, 1])
HALVES = f32([-1.5, -0.5, 0.5, 1.5, 2.5, 2.3])
EMPTY = normal(0, 3)


def _one_input():
    for op, function in {
        "Abs": abs,
        "Neg": np.negative,
        "Sign": np.sign,
        "Square": np.square,
        "Exp": np.exp,
        "Expm1": np.expm1,
        "Sin": np.sin,
        "Cos": np.cos,
        "Atan": np.arctan,
        "Sinh": np.sinh,
        "Cosh": np.cosh,
        "Tanh": np.tanh,
        "Asinh": np.arcsinh,
        "Erf": _each(math.erf),
        "Erfc": _each(math.erfc),
        "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "Relu": lambda x: np.maximum(x, 0),
        "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
        "Selu": lambda x: 1.050700987 * np.where(x > 0, x, 1.673263242 * np.expm1(x)),
        "LeakyRelu": lambda x: np.where(x > 0, x, 0.2 * x),
        "Softplus": lambda x: np.log1p(np.exp(x)),
        "Softsign": lambda x: x / (1 + abs(x)),
        "Softmax": lambda x: np.exp(_log_softmax(x)),
        "LogSoftmax": _log_softmax,
        "L2Loss": lambda x: (x * x).sum() / 2,
        "Identity": np.copy,
        "StopGradient": np.copy,
        "ZerosLike": np.zeros_like,
        "OnesLike": np.ones_like,
    }.items():
        case(op, [X], function)
    for op, function in {"Sqrt": np.sqrt, "Log": np.log, "Log1p": np.log1p}.items():
        case(op, [POSITIVE], function)
    case("Rsqrt", [POSITIVE], POSITIVE**-0.5)
    case("Reciprocal", [POSITIVE], 1 / POSITIVE)
    case("Lgamma", [POSITIVE], _each(math.lgamma))
    case("Acosh", [POSITIVE + 1], np.arccosh)
    case("Relu6", [X * 9], lambda x: x.clip(0, 6))
    for op, function in {
        "Tan": np.tan,
        "Asin": np.asin,
        "Acos": np.acos,
        "Atanh": np.atanh,
    }.items():
        case(op, [UNIT], function)
    for op, function in {"Floor": np.floor, "Ceil": np.ceil, "Round": np.rint}.items():
        case(op, [HALVES], function)
    case("Rint", [HALVES], np.rint)
    for op, function in {"IsNan": np.isnan, "IsInf": np.isinf, "IsFinite": np.isfinite}.items():
        case(op, [ODD], function)
    for op, function in {"Real": np.real, "Imag": np.imag, "Conj": np.conj}.items():
        case(op, [Z], function)
    case("ComplexAbs", [Z], abs)
    case("Exp", [Z], np.exp)
    case("Relu", [ODD], f32([np.nan, np.inf, 0, 0, 1]))
    case("Abs", [INTS], abs)
    case("LogicalNot", [BITS], ~BITS)
    case("Invert", [INTS], ~INTS)
    case("Cast", [HALVES], i32([-1, 0, 0, 1, 2, 2]), DstT="int32")
    case("Cast", [X], X.astype(float), DstT="float64")
    case("Cast", [Z], Z.real, DstT="float32")
    case("Cast", [INTS], INTS != 0, DstT="bool")
    case("Bitcast", [X], X.view(np.int32), type="int32")
    case("Bitcast", [INTS], INTS.view(np.uint8).reshape(2, 3, 4), type="uint8")
    case("Bitcast", [INTS.T.copy()], lambda x: x.view(np.int64)[:, 0], type="int64")
    refused("Sin", [INTS], "x cannot be int32")
    refused("Softmax", [f32(1)], "rank 1 or more")
    refused("Bitcast", [X], "are 3 and 2", type="int64")


def _several_inputs():
    for op, function in {
        "AddV2": np.add,
        "Add": np.add,
        "Sub": np.subtract,
        "Mul": np.multiply,
        "RealDiv": np.divide,
        "Div": np.divide,
        "Maximum": np.maximum,
        "Minimum": np.minimum,
        "FloorDiv": np.floor_divide,
        "FloorMod": np.mod,
        "TruncateMod": np.fmod,
        "Atan2": np.arctan2,
        "SquaredDifference": lambda x, y: (x - y) ** 2,
    }.items():
        case(op, [X, ROW], function)
    for op, function in {
        "FloorDiv": np.floor_divide,
        "FloorMod": np.mod,
        "TruncateMod": np.fmod,
        **dict.fromkeys(["Div", "TruncateDiv"], lambda x, y: i32(x / y)),
    }.items():
        case(op, [INTS, DIVISORS], function)
        refused(op, [INTS, i32([1, 0, 1])], "integer division by zero")
    for op, function in {
        "Equal": np.equal,
        "NotEqual": np.not_equal,
        "Less": np.less,
        "Greater": np.greater,
        "LessEqual": np.less_equal,
        "GreaterEqual": np.greater_equal,
        "BitwiseAnd": np.bitwise_and,
        "BitwiseOr": np.bitwise_or,
        "BitwiseXor": np.bitwise_xor,
    }.items():
        case(op, [INTS, i32([7, 5, -1])], function)
    case("AddV2", [np.int64([2**40]), np.int64(1)], np.add)
    case("AddV2", [np.float64(1), np.float64(1e-12)], np.add)
    case("Mul", [Z, W], np.multiply)
    case("SquaredDifference", [Z, W], (abs(Z - W) ** 2).astype(Z.dtype))
    case("Maximum", [ODD, ODD[::-1]], np.maximum)
    case("Pow", [POSITIVE, ROW], np.power)
    case("Pow", [i32([3, -2, 0, 2, -1]), i32([4, 5, 0, 64, 65])], i32([81, -32, 1, 0, -1]))
    case("DivNoNan", [f32([1, 2]), f32([0, 4])], f32([0, 0.5]))
    case("Xlogy", [X, POSITIVE], X * np.log(POSITIVE))
    case("Xlogy", [f32(0), f32(0)], f32(0))
    case("LogicalAnd", [BITS, OTHER_BITS], np.logical_and)
    case("LogicalOr", [BITS, BITS[0]], np.logical_or)
    case("LeftShift", [i32([1, 3, 1]), i32([4, -1, 40])], i32([16, 3, -(2**31)]))
    case("RightShift", [i32([64, -64, -5]), i32([2, 3, 40])], i32([16, -8, -1]))
    case("Complex", [X, ROW], X + 1j * ROW)
    case("SelectV2", [BITS, X, ROW], np.where)
    case("ClipByValue", [X, f32(-0.3), f32(0.4)], np.clip)
    case("AddN", [X, Y, UNIT], X + Y + UNIT)
    refused("AddV2", [X, normal(2)], r"\[2,3\] and \[2\] do not broadcast")
    refused("AddV2", [X, INTS], "y is int32, but an earlier input is float32")
    refused("Pow", [INTS, DIVISORS], "power -3")
    refused("AddN", [X, ROW], "incompatible")
    refused("ClipByValue", [X, ROW, ROW], "incompatible")


def _along_axes():
    for op, function in {"Sum": np.sum, "Prod": np.prod, "Mean": np.mean, "Max": np.max}.items():
        case(op, [CUBE], function(CUBE, (0, -1)), axis=[0, -1])
    case("Min", [CUBE], CUBE.min(1, keepdims=True), axis=1, keep_dims=True)
    case("Sum", [CUBE], np.sum)
    case("Sum", [X], X, axis=[])
    case("Sum", [np.int8([100, 100])], np.int8(-56), axis=0)
    case("Mean", [INTS], i32([-1, -1, 6]), axis=0)
    case("Mean", [np.ones(4096, np.float16) * 100], np.float16(100), axis=0)
    case("Max", [EMPTY], f32([-np.inf] * 3), axis=0)
    case("All", [BITS], BITS.all(0), axis=0)
    case("Any", [BITS], BITS.any(0), axis=0)
    case("ArgMax", [CUBE], CUBE.argmax(-1), dimension=-1)
    case("ArgMin", [i32([3, 1, 1])], i32(1), dimension=0, output_type="int32")
    case("Cumsum", [X], X.cumsum(1), axis=1)
    case("Cumsum", [i32([1, 2, 3])], i32([5, 3, 0]), axis=0, exclusive=True, reverse=True)
    case("Cumprod", [f32([2, 3, 4])], f32([1, 2, 6]), axis=-1, exclusive=True)
    order = i32(np.argsort(-CUBE)[..., :2])
    case("TopKV2", [CUBE], [np.take_along_axis(CUBE, order, -1), order], k=2)
    case("TopKV2", [i32([1, 5, 5, 2])], [i32([5, 5]), i32([1, 2])], k=2)
    case("Sort", [X], np.sort)
    case("Sort", [INTS], np.sort(INTS, 0)[::-1], axis=0, direction="DESCENDING")
    case("ArgSort", [i32([1, 5, 5, 2])], i32([1, 2, 3, 0]), direction="DESCENDING")
    refused("Sum", [X], r"axis 2 is not in \[-2, 2\)", axis=2)
    refused("Sum", [X], "one axis twice", axis=[1, -1])
    refused("ArgMax", [EMPTY], "axis 0 is empty", dimension=0)
    refused("Cumsum", [X], "axis -3", axis=-3)
    refused("TopKV2", [X], "k is 4, more than 3", k=4)
    refused("TopKV2", [X], "k must not be negative", k=-1)


def _windows(image, size, strides, padding, dilations=(1, 1), filler=0.0):
    """[batch, row, column, channel, window row, window column] of an NHWC image."""
    padded = np.pad(image, [(0, 0), *padding, (0, 0)], constant_values=filler)
    spans = [(n - 1) * d + 1 for n, d in zip(size, dilations, strict=True)]
    view = sliding_window_view(padded, spans, (1, 2))
    return view[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]


def _products_and_windows():
    tall, stack = normal(3, 4), normal(5, 1, 2, 3)
    case("MatMul", [X, tall], np.matmul)
    case("MatMul", [tall, X], tall.T @ X.T, transpose_a=True, transpose_b=True)
    case("MatMul", [INTS, INTS], INTS @ INTS.T, transpose_b=True)
    case("MatMul", [EMPTY, EMPTY], EMPTY.T @ EMPTY, transpose_a=True)
    case("BatchMatMulV2", [stack, CUBE], np.matmul)
    case("BatchMatMulV2", [Z, W], Z.conj().T @ W, adj_x=True)
    for equation, inputs in {
        "bij,kj->bki": [CUBE, tall],
        "...ij,...jk->...ik": [stack, CUBE],
        "ii->i": [normal(3, 3)],
        "i...j->j...": [CUBE],
    }.items():
        case("Einsum", inputs, np.einsum(equation, *inputs), equation=equation)
    refused("MatMul", [X, Y], "are 3 and 2; did you mean transpose_b=True")
    refused("MatMul", [CUBE, X], "a must have rank 2, not 3")
    refused("BatchMatMulV2", [normal(3, 2, 3), CUBE], "do not broadcast")
    refused("Einsum", [X, Y], "lengths of 'j'", equation="ij,jk->ik")
    refused("Einsum", [X], "must be like", equation="ij")
    refused("Einsum", [X], "label 'k'", equation="ij->k")

    image, kernel, ones = normal(2, 5, 6, 2), normal(3, 2, 2, 4), [1, 1, 1, 1]
    twos, none = [1, 2, 2, 1], [(0, 0), (0, 0)]

    def conv(*how):
        return np.einsum("nyxchw,hwco->nyxo", _windows(image, (3, 2), *how), kernel)

    valid, both = {"strides": ones, "padding": "VALID"}, [image, kernel]
    case("Conv2D", both, conv((1, 1), none), **valid)
    case("Conv2D", both, conv((2, 1), [(1, 1), (0, 1)]), strides=[1, 2, 1, 1], padding="SAME")
    case("Conv2D", both, conv((1, 1), none, (2, 2)), **valid, dilations=twos)
    explicit = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 0, 0, 1, 0, 0]}
    case("Conv2D", both, conv((1, 1), [(1, 0), (0, 1)]), strides=ones, **explicit)
    first = [image.transpose(0, 3, 1, 2), kernel]
    case("Conv2D", first, conv((1, 1), none).transpose(0, 3, 1, 2), **valid, data_format="NCHW")
    each = np.einsum("nyxchw,hwcm->nyxcm", _windows(image, (3, 2), (1, 1), none), kernel)
    case("DepthwiseConv2dNative", both, each.reshape(2, 3, 5, 8), **valid)
    case("Conv2D", [image, kernel.reshape(3, 2, 1, 8)], each.reshape(2, 3, 5, 8), **valid)
    same = _windows(image, (2, 2), (2, 2), [(0, 1), (0, 0)], filler=np.nan)
    case("MaxPool", [image], np.nanmax(same, (4, 5)), ksize=twos, strides=twos, padding="SAME")
    case("AvgPool", [image], np.nanmean(same, (4, 5)), ksize=twos, strides=twos, padding="SAME")
    padded = _windows(image, (2, 2), (1, 1), [(1, 0), (0, 1)], filler=-np.inf)
    case("MaxPool", [image], padded.max((4, 5)), ksize=twos, strides=ones, **explicit)
    refused("Conv2D", [image, normal(3, 2, 3, 4)], "3 channels must divide", **valid)
    refused("Conv2D", [image, normal(8, 2, 2, 4)], "window of 8 does not fit in 5", **valid)
    refused("Conv2D", both, "strides must be in", strides=[1, 0, 1, 1], padding="SAME")
    refused("Conv2D", both, "not one of 'SAME'", strides=ones, padding="same")
    refused("MaxPool", [image], "ksize needs 4 entries", ksize=[2, 2], **valid)


def _losses():
    labels, logs = i32([2, 0]), _log_softmax(X)
    hot, soft = np.eye(3, dtype=np.float32)[labels], np.exp(_log_softmax(Y))
    dense, sparse = "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"
    case(dense, [X, soft], [-(soft * logs).sum(1), np.exp(logs) - soft])
    case(sparse, [X, labels], [-(hot * logs).sum(1), np.exp(logs) - hot])
    case("BiasAdd", [X, ROW], np.add)
    case("BiasAdd", [CUBE, ROW], CUBE + ROW[:, None], data_format="NCHW")
    refused(sparse, [X, i32([0, 3])], r"labels\[1\] = 3 is not in \[0, 3\)")
    refused(sparse, [X, i32([0])], "batch sizes")
    refused("BiasAdd", [CUBE, ROW], "are 4 and 3")


def strided(index):
    """StridedSlice's attributes for a NumPy index."""
    masks = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
    found = {"begin": [], "end": [], "strides": []} | dict.fromkeys(masks, 0)
    for i, entry in enumerate(index):
        single, ranged = isinstance(entry, int), isinstance(entry, slice)
        cut = entry if ranged else slice(entry, entry + 1) if single else slice(0, 0)
        found["begin"].append(cut.start or 0)
        found["end"].append(cut.stop or 0)
        found["strides"].append(cut.step or 1)
        bits = (cut.start is None, cut.stop is None, entry is ..., entry is None, single)
        for mask, bit in zip(masks, bits, strict=True):
            found[mask] |= bit << i
    return found


def _layout():
    case("Reshape", [CUBE], CUBE.reshape(4, 6), shape=[4, -1])
    case("Reshape", [EMPTY], EMPTY.reshape(3, 0), shape=[3, -1])
    case("Reshape", [f32([])], normal(0, 3, 0), shape=[0, 3, -1])
    case("ExpandDims", [X], X[..., None], axis=-1)
    case("Squeeze", [X[None, :, None]], X)
    case("Squeeze", [X[None, :, None]], X[None], axis=[-2])
    case("Transpose", [CUBE], CUBE.transpose(2, 0, 1), perm=[2, 0, 1])
    case("Transpose", [X], X.T)
    case("ReverseV2", [CUBE], CUBE[::-1, :, ::-1], axis=[0, -1])
    case("BroadcastTo", [ROW], np.tile(ROW, (2, 1)), shape=[2, 3])
    case("Tile", [X], np.tile(X, (2, 3)), multiples=[2, 3])
    widths = [[1, 0], [2, 1]]
    case("Pad", [X], np.pad(X, widths), paddings=widths)
    case("PadV2", [X, f32(7)], np.pad(X, widths, constant_values=7), paddings=widths)
    case("ConcatV2", [X, EMPTY, Y], np.vstack([X, Y]), axis=-2)
    case("Pack", [X, Y], np.stack([X, Y], -1), axis=-1)
    case("Unpack", [X], list(X.T), num=3, axis=1)
    case("Split", [CUBE], np.split(CUBE, 2, -1), axis=-1, num_split=2)
    case("SplitV", [CUBE], np.split(CUBE, [1, 1], 2), size_splits=[1, 0, -1], axis=2, num_split=3)
    case("MatrixBandPart", [CUBE], np.tril(CUBE), num_lower=-1, num_upper=0)
    case("MatrixBandPart", [CUBE], np.triu(np.tril(CUBE, 1)), num_lower=0, num_upper=1)
    case("Slice", [CUBE], CUBE[1:, :2, 1:], begin=[1, 0, 1], size=[1, 2, -1])
    for index in [np.s_[-1, 1:], np.s_[..., None, ::-2], np.s_[None, :9, 2:0:-1, 1], np.s_[:, 2:1]]:
        case("StridedSlice", [CUBE], CUBE[index], **strided(index))
    refused("Reshape", [X], "are 6 and 8", shape=[2, 4])
    refused("Reshape", [X], "only one length", shape=[-1, -1])
    refused("Reshape", [X], "not a multiple of 4", shape=[4, -1])
    refused("ExpandDims", [X], "axis 3", axis=3)
    refused("Squeeze", [X], "axis 0 has length 2", axis=[0])
    refused("Transpose", [X], "one axis twice", perm=[0, 0])
    refused("BroadcastTo", [X], "does not broadcast to", shape=[3])
    refused("Tile", [X], "needs 2 entries", multiples=[2])
    refused("Pad", [X], "must not be negative", paddings=[[0, 0], [-1, 0]])
    refused("ConcatV2", [X, X.T], "lengths of axis 1", axis=0)
    refused("Pack", [X, ROW], "incompatible")
    refused("Unpack", [X], "are 3 and 2", num=3)
    refused("Split", [X], "2 does not divide 3", axis=1, num_split=2)
    refused("SplitV", [X], "add up to 2", size_splits=[1, 1], axis=1, num_split=2)
    refused("MatrixBandPart", [X], "num_lower is more than 2", num_lower=3, num_upper=0)
    refused("Slice", [X], "ends at 4, past 3", begin=[0, 2], size=[1, 2])
    refused("StridedSlice", [X], "index 2 is outside axis 0", **strided([2]))
    refused("StridedSlice", [X], "3 indices are too many", **strided([0, 0, 0]))
    refused("StridedSlice", [X], "only one ellipsis", **strided([..., ...]))
    refused("StridedSlice", [X], r"strides\[0\] is 0", begin=[0], end=[1], strides=[0])


def _indexing():
    picks, places, updates = i32([[2, 0], [1, 1]]), i32([[1, 2], [0, 0], [1, 2]]), normal(3, 4)

    def scattered(function, start):
        result = start.copy()
        function.at(result, tuple(places.T), updates)
        return result

    case("GatherV2", [CUBE, picks], CUBE.take(picks, 1), axis=1)
    case("GatherV2", [X, picks], np.take_along_axis(X, picks, 1), axis=1, batch_dims=1)
    case("GatherNd", [CUBE, places], CUBE[tuple(places.T)])
    case("ScatterNd", [places, updates], scattered(np.add, 0 * CUBE), shape=[2, 3, 4])
    for name, function in {
        "Add": np.add,
        "Sub": np.subtract,
        "Max": np.fmax,
        "Min": np.fmin,
    }.items():
        case(f"TensorScatter{name}", [CUBE, places, updates], scattered(function, CUBE))
    case("TensorScatterUpdate", [X, i32([[1]]), ROW[None]], np.stack([X[0], ROW]))
    sums = np.stack([0 * updates[0], updates[0] + updates[2]])
    case("UnsortedSegmentSum", [updates, i32([1, -1, 1])], sums, num_segments=2)
    hot = f32([[0, 0, 5], [0, 0, 0], [5, 0, 0]]) - 1
    case("OneHot", [i32([2, -1, 0]), f32(4), f32(-1)], hot, depth=3)
    case("OneHot", [i32([2, 3, 0]), f32(4), f32(-1)], hot.T, depth=3, axis=0)
    refused("GatherV2", [X, picks], r"indices\[0,0\] = 2 is not in \[0, 2\)", axis=0)
    refused("GatherV2", [X, i32(-1)], r"indices\[\] = -1 is not in", axis=0)
    refused("GatherV2", [ROW, np.int64([2**32])], "= 4294967296 is not in", axis=0)
    refused("GatherNd", [X, i32([[0, 1], [1, 3]])], r"indices\[1,1\] = 3 is not in \[0, 3\)")
    refused("GatherNd", [ROW, picks], "2 coordinates are too many")
    refused("ScatterNd", [i32([[4]]), f32([1])], "= 4 is not in", shape=[4])
    refused("TensorScatterAdd", [CUBE, places, X], r"updates must have shape \[3,4\]")
    refused("TensorScatterAdd", [X, i32([1]), ROW], "indices must have rank 2 or more")
    refused("TensorScatterUpdate", [ROW, i32([[-1]]), f32([1])], "= -1 is not in")
    refused("UnsortedSegmentSum", [ROW, i32([0, 1, 2])], "= 2 is not in", num_segments=2)
    refused("OneHot", [picks, f32(1), f32(0)], "depth must not be negative", depth=-1)


def _sources_and_checks():
    def bounds(dtype, *values):
        return dict(zip(("start", "limit", "delta"), map(dtype, values), strict=True))

    case("Const", [], X, value=X)
    case("Fill", [i32(7)], np.full((2, 3), 7, np.int32), dims=[2, 3])
    case("Range", [], i32([9, 5, 1]), **bounds(i32, 9, 0, -4))
    case("Range", [], f32([0, 0.1, 0.2]), **bounds(f32, 0, 0.3, 0.1))
    case("LinSpace", [f32(1), f32(2)], f32([1, 1.5, 2]), num=3)
    for op in ("RandomUniform", "RandomStandardNormal", "TruncatedNormal"):
        case(op, [], X, shape=[2, 3], dtype="float32", seed=1)
    case("RandomUniformInt", [i32(0), i32(9)], INTS, shape=[2, 3])
    case("RandomShuffle", [X], X)
    case("Multinomial", [X], np.zeros((2, 5), np.int64), num_samples=5)
    case("Shape", [CUBE], i32([2, 3, 4]))
    case("ShapeN", [X, f32(1)], [np.int64([2, 3]), np.int64([])], out_type="int64")
    case("Rank", [CUBE], i32(3))
    case("Size", [CUBE], i32(24))
    case("IdentityN", [X, INTS], [X, INTS])
    case("EnsureShape", [X], X, shape=[None, 3])
    case("EnsureShapeN", [X, ROW, i32(1)], [X, ROW, i32(1)], shapes=[None, [None], []])
    case("Assert", [True, X], [])
    case("CheckNumerics", [X], X, message="fine")
    refused("Fill", [f32(1)], "lengths of 0 or more", dims=[-1])
    refused("Fill", [ROW], "value must have rank 0", dims=[3])
    refused("Range", [], "delta must not be 0", **bounds(i32, 0, 1, 0))
    refused("Range", [], "lead away", **bounds(i32, 0, 5, -1))
    refused("RandomUniform", [], "not one of float16", shape=[2], dtype="int32")
    refused("RandomUniformInt", [i32(3), i32(3)], "minval 3 must be less than maxval 3", shape=[1])
    refused("EnsureShape", [X], r"\[2,3\] and \[\?,4\]", shape=[None, 4])
    refused("EnsureShapeN", [X, ROW], r"\[3\] and \[\]", shapes=[None, []])
    refused("Assert", [False, INTS, np.complex64(1j)], r"failed \[7 -7 0 ...\] \[1j\]")
    refused("Assert", [BITS, X], "condition must have rank 0")
    refused("CheckNumerics", [ODD], "'loss': the tensor had Inf and NaN", message="loss")


_one_input()
_several_inputs()
_along_axes()
_products_and_windows()
_losses()
_layout()
_indexing()
_sources_and_checks()
