"""Turns the arguments of `Session.run` into an op's input tensors and attributes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from outboard.eager import hosts
from outboard.eager.dispatch import Place
from outboard.eager.operators import Operators
from outboard.eager.signatures import Input, Signature
from outboard.eager.tensors import Tensor
from outboard_proto.dtypes import DType
from outboard_proto.errors import InvalidArgument

if TYPE_CHECKING:
    from outboard.eager.session import Session

_FLOAT32 = np.dtype(np.float32)


def arrange(
    session: Session,
    signature: Signature,
    arguments: Sequence[Any],
    keywords: dict[str, Any],
    place: Place | None,
) -> list[Tensor]:
    """Return the inputs, and leave the attributes in `keywords`."""
    pairs = signature.assign(arguments, keywords)
    try:
        shared = _group_dtypes(pairs)
        near = session._place_among([value for _, value in pairs], place)
        inputs = []
        for entry, value in pairs:
            dtype = shared.get(entry.group) if entry else None
            if entry is None or not entry.is_static or isinstance(value, Operators):
                inputs.append(session._as_tensor(value, dtype, near))
            elif _holds_tensors(value):
                inputs.append(session._as_tensor(value, None, near))
            elif entry.group and hosts.is_untyped(value):
                keywords[entry.name] = hosts.to_array(value, dtype)
            else:
                keywords[entry.name] = value
    except InvalidArgument as error:
        if str(error).startswith(signature.name):
            raise
        raise InvalidArgument(f"{signature.name}: {error}") from None
    return inputs


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(x, Operators) for x in value)


def _group_dtypes(pairs: Sequence[tuple[Input | None, Any]]) -> dict[str, DType | None]:
    """The dtype that Python's numbers take in each group of inputs that has any."""
    found: dict[str, DType | None] = {}
    for entry, value in pairs:
        if entry and entry.group and entry.group not in found and hosts.is_untyped(value):
            members = [value for other, value in pairs if other and other.group == entry.group]
            found[entry.group] = _common_dtype(members, entry.dtypes)
    return found


def _common_dtype(members: Sequence[Any], allowed: Sequence[DType]) -> DType | None:
    for value in members:
        if isinstance(value, Operators):
            return spec.dtype if (spec := value._hint()) else None
        if not hosts.is_untyped(value):
            return None if _holds_tensors(value) else hosts.to_array(value).dtype
    defaults = [hosts.to_array(value).dtype for value in members]
    widest = max(defaults, key=lambda dtype: ("biufc".find(dtype.kind), dtype.itemsize))
    needs_float = widest.kind == "i" and widest not in allowed and _FLOAT32 in allowed
    return _FLOAT32 if needs_float else widest
