"""The PJRT_Api function table. Every slot is filled, because hosts call some without looking."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable

from outboard.plugin import _edge, abi
from outboard.plugin.answers import GETTERS
from outboard.plugin.calls import HANDLERS
from outboard.plugin.pointers import NO_POINTERS
from outboard_proto.errors import Unimplemented

_NO_HANDLERS = (
    "an FFI handler must be loaded where the program runs; "
    "start the server with `outboard serve --ffi TARGET=LIBRARY:SYMBOL`"
)
_REASONS = {
    "Buffer_IncreaseExternalReferenceCount": NO_POINTERS,
    "Buffer_OpaqueDeviceMemoryDataPointer": NO_POINTERS,
    "Client_CreateViewOfDeviceBuffer": NO_POINTERS,
    "Client_DmaMap": NO_POINTERS,
    "FFI_Register_Handler": _NO_HANDLERS,
    "FFI_Type_Register": _NO_HANDLERS,
}


def _refusal(name: str) -> Callable[[int, bool], None]:
    def refuse(address: int, interrupted: bool) -> None:
        raise Unimplemented(_REASONS.get(name, f"Outboard does not implement PJRT_{name}"))

    return refuse


def _function(name: str) -> int:
    return _edge.FUNCTIONS.get(name) or _edge.route(
        abi.SLOTS[name],
        HANDLERS.get(name) or _refusal(name),
        prepared=name in GETTERS and name not in HANDLERS,
        destructor=name.endswith("_Destroy"),
    )


def _pin(format: str, *fields: int) -> int:
    """A struct whose first field is its size. It is never freed: hosts use it to the very end."""
    data = struct.pack("N" + format, struct.calcsize("N" + format), *fields)
    memory = ctypes.create_string_buffer(data)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    return ctypes.addressof(memory)


def _build() -> int:
    extension = 0
    for type, names in abi.EXTENSIONS.items():
        extension = _pin(f"iP{len(names)}P", type, extension, *map(_function, names))
    version = (struct.calcsize("NPii"), 0, *abi.VERSION)
    functions = map(_function, abi.API_FUNCTIONS)
    return _pin(f"PNPii{len(abi.API_FUNCTIONS)}P", extension, *version, *functions)


API_ADDRESS = _build()
_CAPSULE_NAME = b"pjrt_c_api"
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)
CAPSULE = _new_capsule(("PyCapsule_New", ctypes.pythonapi))(API_ADDRESS, _CAPSULE_NAME, None)
