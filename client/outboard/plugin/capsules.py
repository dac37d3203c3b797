"""DLPack capsules of host arrays, with the dtypes that NumPy's own DLPack lacks."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from outboard_proto import dtypes
from outboard_proto.framing import Array

_CPU = (1, 0)  # a device type and an id
_UNSIGNED = 1
# DLDataTypeCode. NumPy takes these as unsigned integers of the same size.
_CODES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_NAMES = {code: name for name, code in _CODES.items()}
# Where the DLTensor starts in a DLManagedTensor, and in a DLManagedTensorVersioned.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_CODE_OFFSET = 20  # in a DLTensor, after the data, the device and the rank

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def pack(array: Array) -> Any:
    """The capsule shares the array, which must be writable."""
    if array.dtype.name in _CODES:
        capsule = array.view(f"u{array.itemsize}").__dlpack__()
        _type_code(capsule).value = _CODES[array.dtype.name]
        return capsule
    if array.dtype.isbuiltin != 1:
        raise BufferError(f"{array.dtype} has no DLPack equivalent; use np.asarray")
    return array.__dlpack__()


def unpack(capsule: Any) -> Array:
    """Consumes the capsule. NumPy refuses one that is not in host memory."""
    code = _type_code(capsule)
    if (name := _NAMES.get(code.value)) is None:
        return np.from_dlpack(_Producer(capsule))
    code.value = _UNSIGNED
    return np.from_dlpack(_Producer(capsule)).view(dtypes.parse(name))


def _type_code(capsule: Any) -> ctypes.c_uint8:
    if (name := _name_of(capsule)) not in _TENSOR_OFFSETS:
        raise BufferError(f"a DLPack capsule can be consumed only once, and this is {name!r}")
    tensor = _pointer_of(capsule, name) + _TENSOR_OFFSETS[name]
    return ctypes.c_uint8.from_address(tensor + _CODE_OFFSET)


class _Producer:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU
