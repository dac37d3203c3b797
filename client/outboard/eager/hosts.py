"""Values on this host, as the NumPy arrays that are uploaded."""

from __future__ import annotations

import reprlib
from typing import Any

import numpy as np

from outboard_proto import dtypes
from outboard_proto.dtypes import DType
from outboard_proto.errors import InvalidArgument
from outboard_proto.framing import Array


def is_untyped(value: Any) -> bool:
    """Whether it is made of Python's numbers, which take the dtype of what they meet."""
    if isinstance(value, list | tuple):
        return not value or is_untyped(value[0])
    return isinstance(value, int | float | complex | range)


def dtype_for(value: Any, wanted: Any) -> Any:
    """The dtype to ask of `to_array` for an operand: an array is never converted unasked."""
    return wanted if is_untyped(value) else None


def to_array(value: Any, dtype: Any = None) -> Array:
    """With no dtype, arrays keep theirs and Python's numbers get TensorFlow's."""
    array = _read(value)
    if dtype is not None:
        return _cast(array, dtypes.parse(dtype))
    if is_untyped(value) and not isinstance(value, np.generic):
        if array.dtype.kind == "f":
            return _cast(array, np.dtype(np.float32))
        if array.dtype.kind == "i" and ((narrow := array.astype(np.int32)) == array).all():
            return narrow
    return array.astype(dtypes.parse(array.dtype), copy=False)


def from_dlpack(producer: Any) -> Array:
    try:
        return np.from_dlpack(producer)
    except (BufferError, RuntimeError, TypeError, AttributeError) as error:
        # NumPy's DLPack has no bfloat16 or float8, which its arrays can hold all the same.
        if getattr(getattr(producer, "dtype", None), "kind", "") == "V":
            return np.asarray(producer)
        raise InvalidArgument(
            f"cannot read a {type(producer).__name__} through DLPack; it must be in host "
            f"memory: {error}"
        ) from None


def _read(value: Any) -> Array:
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return from_dlpack(value)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InvalidArgument(f"{reprlib.repr(value)} is not an array: {error}") from None
    if array.dtype.kind in "OSUMm" or array.dtype.names:
        raise InvalidArgument(
            f"{reprlib.repr(value)} is not an array of numbers of 64 bits or less"
        )
    return array


def _cast(array: Array, dtype: DType) -> Array:
    """Floats may be rounded. Any other change of a value is refused."""
    if array.dtype == dtype:
        return array
    is_exact = dtype.kind in "biu" or "int" in dtype.name
    if array.dtype.kind != "c" or dtype.kind == "c":
        with np.errstate(all="ignore"):
            result = array.astype(dtype)
        if not is_exact or np.array_equal(result, array):
            return result
    raise InvalidArgument(
        f"{np.array2string(array, threshold=8)} cannot be {dtypes.name(dtype)} without changing; "
        "Cast the other operand, or convert this one first"
    )
