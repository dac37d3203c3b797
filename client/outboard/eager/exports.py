"""Reads a `jax.export` artifact, as an object or serialized, without JAX."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flatbuffers import number_types, table

from outboard_proto.errors import InvalidArgument

# Positions among the fields of `Exported`, in JAX's serialization.fbs.
_IN_AVALS, _SHORT_DEVICE_COUNT, _PLATFORMS, _MODULE, _KEPT = 3, 6, 9, 13, 15
_ORDERED_EFFECTS, _USES_GLOBAL_CONSTANTS, _DEVICE_COUNT, _IN_AVAL_INDICES = 10, 16, 18, 22


@dataclass(frozen=True)
class Export:
    module: bytes
    platforms: Sequence[str]
    input_count: int
    kept: Sequence[int]
    """The positions of the inputs that the module takes. It drops those that it does not use."""
    device_count: int
    has_ordered_effects: bool
    uses_global_constants: bool
    """It takes the index of a platform, or the values of symbolic dimensions."""


def from_object(exported: Any) -> Export:
    return Export(
        module=exported.mlir_module_serialized,
        platforms=exported.platforms,
        input_count=len(exported.in_avals),
        kept=exported.module_kept_var_idx,
        device_count=exported.nr_devices,
        has_ordered_effects=bool(exported.ordered_effects),
        uses_global_constants=exported.uses_global_constants,
    )


def is_serialized(data: bytes) -> bool:
    """A flatbuffer starts with a small offset, which neither text nor MLIR's magic number is."""
    return len(data) > 4 and data[2:4] == b"\0\0"


def from_bytes(data: bytes) -> Export:
    root = table.Table(data, int.from_bytes(data[:4], "little"))

    def slot(field: int) -> int:
        return 4 + 2 * field

    def scalar(field: int, flags: Any) -> int:
        return int(root.GetSlot(slot(field), 0, flags))

    def length(field: int) -> int:
        return int(root.VectorLen(offset)) if (offset := root.Offset(slot(field))) else 0

    def vector(field: int, flags: Any) -> Any:
        return root.GetVectorAsNumpy(flags, root.Offset(slot(field))) if length(field) else []

    try:
        names = root.Vector(root.Offset(slot(_PLATFORMS)))
        return Export(
            module=bytes(vector(_MODULE, number_types.Uint8Flags)),
            platforms=[root.String(names + 4 * i).decode() for i in range(length(_PLATFORMS))],
            input_count=length(_IN_AVAL_INDICES) or length(_IN_AVALS),
            kept=list(map(int, vector(_KEPT, number_types.Uint16Flags))),
            device_count=scalar(_DEVICE_COUNT, number_types.Uint32Flags)
            or scalar(_SHORT_DEVICE_COUNT, number_types.Int16Flags),
            has_ordered_effects=bool(length(_ORDERED_EFFECTS)),
            uses_global_constants=bool(scalar(_USES_GLOBAL_CONSTANTS, number_types.BoolFlags)),
        )
    except (struct.error, ValueError, TypeError) as error:
        raise InvalidArgument(f"this is not a whole jax.export artifact: {error}") from None
