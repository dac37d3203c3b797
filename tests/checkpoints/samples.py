"""The arrays that the test checkpoints hold, and ways to read and compare them."""

from pathlib import Path

import ml_dtypes  # noqa: F401 (gives NumPy the dtypes' names)
import numpy as np

from outboard_server.checkpoints import open_checkpoint

BUNDLES = Path(__file__).with_name("bundles")
VARIABLE = "{}/.ATTRIBUTES/VARIABLE_VALUE"


def ramp(*shape, dtype="float32"):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_FLOATS = ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]
EVERY_DTYPE = {
    **{name: (ramp(2, 3) - 2 * name.startswith("i")).astype(name) for name in _INTEGERS},
    **{name: (ramp(2, 3) / 2 - 1).astype(name) for name in _FLOATS},
    "bool": ramp(5) % 2 == 1,
    "complex64": (ramp(3) * (1 - 2j)).astype("complex64"),
    "scalar": np.array(2.5, "float32"),
    "empty": ramp(0, 3),
    "größe/重み": ramp(2),
}
ONLY_TENSORFLOW = {
    "complex128": ramp(3, dtype="float64") * (1 - 2j),
    "int4": (ramp(5) - 2).astype("int4"),
    "uint4": ramp(5, dtype="uint4"),
}
# Name: the whole array, and its slices as TensorFlow spells them.
SLICED = {
    "rows": (ramp(5, 3), ["0,2:-", "2,3:-"]),
    "columns": (ramp(3, 5, dtype="int16"), ["-:0,1", "-:1,4"]),
    "grid": (ramp(4, 2, 4), ["0,1:-:0,3", "1,3:-:0,3", "-:-:3,1"]),
    "long": (ramp(8300, dtype="uint8"), ["0,63", "63,1", "64,8128", "8192,108"]),
}
MODEL = {VARIABLE.format("kernel"): ramp(3, 4), VARIABLE.format("bias"): ramp(4) - 1}


def read(checkpoint, name, progress=None):
    spec = checkpoint.spec(name)
    out = np.full(spec.nbytes, 0xA5, np.uint8).view(spec.dtype).reshape(spec.shape)
    checkpoint.read_into(name, out, progress)
    return out


def load(data_dir, path):
    checkpoint = open_checkpoint(data_dir, path)
    return {name: read(checkpoint, name) for name in checkpoint.specs}


def assert_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, err_msg=name, strict=True)
