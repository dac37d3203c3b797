"""Prepares what PJRT's getters return, so that the edge can answer them without Python."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from outboard.plugin import _edge, abi
from outboard_proto.properties import Value

# The slots whose first argument is a handle that may hold their answer.
_HANDLE_FIRST = (
    *("Client_Addressable", "Client_Devices", "Client_Platform", "Client_ProcessIndex"),
    *("Device_", "DeviceDescription_", "Memory_"),
    *("Executable_", "LoadedExecutable_", "Layouts_Executable_"),
)
GETTERS = frozenset(name for name in abi.SLOTS if name.startswith(_HANDLE_FIRST))


def address_of(data: bytes) -> int:
    """Valid for as long as `data` lives."""
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0


class Answers:
    """Everything that an answer points to lives as long as the handle."""

    def __init__(self, handle: _edge.Handle) -> None:
        self.handle = handle

    def fields(self, getter: str, format: str, *values: Any) -> None:
        """The getter's outputs, in `struct` notation: P is a pointer and N a size."""
        self.handle.answer(abi.SLOTS[getter], struct.pack(format, *values))

    def store(self, data: bytes) -> int:
        self.handle.keep(data)
        return address_of(data)

    def array(self, format: str, values: Sequence[int]) -> int:
        return self.store(struct.pack(f"{len(values)}{format}", *values))

    def text(self, getter: str, text: str | bytes) -> None:
        data = text.encode() if isinstance(text, str) else text
        self.fields(getter, "PN", self.store(data), len(data))

    def handles(self, getter: str, handles: Sequence[_edge.Handle]) -> None:
        addresses = [handle.address for handle in handles]
        self.fields(getter, "PN", self.array("P", addresses), len(addresses))

    def serialized(self, getter: str, data: bytes) -> None:
        """For the getters that hand over bytes together with a function to free them."""
        self.fields(getter, "PNPP", self.store(data), len(data), 0, _edge.NO_DELETER)

    def named_values(self, values: Mapping[str, Value]) -> int:
        """The address of an array of PJRT_NamedValue."""
        entries = []
        for name, value in values.items():
            entry = abi.NamedValue(ctypes.sizeof(abi.NamedValue), size=1)
            entry.name, entry.name_size = self.store(name.encode()), len(name.encode())
            match value:
                case str():
                    entry.type, entry.size = abi.NAMED_STRING, len(value.encode())
                    entry.value = self.store(value.encode())
                case list():
                    entry.type, entry.size = abi.NAMED_INT64_LIST, len(value)
                    entry.value = self.array("q", value)
                case float():
                    entry.type = abi.NAMED_FLOAT
                    entry.value = int.from_bytes(ctypes.c_float(value), "little")
                case _:
                    entry.type = abi.NAMED_BOOL if isinstance(value, bool) else abi.NAMED_INT64
                    entry.value = value
            entries.append(bytes(entry))
        return self.store(b"".join(entries))
