"""An op's attribute values, to and from their wire form. The op decides whether they fit it."""

from __future__ import annotations

import contextlib
import reprlib
from typing import Any

import numpy as np

from outboard_proto import dtypes, shapes
from outboard_proto.errors import InvalidArgument
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.operations_pb2 import AttributeValue

MAX_NESTING = 8


def to_wire(value: Any, kind: str = "", is_list: bool = False, _depth: int = 0) -> AttributeValue:
    """Encode a value as the declared `kind` if it has that form, and otherwise as what it is."""
    if not is_list:
        with contextlib.suppress(InvalidArgument):
            if kind == "shape" and isinstance(value, list | tuple):
                return AttributeValue(shape=shapes.to_wire(shapes.parse(value)))
            if kind == "dtype" and isinstance(value, str):
                value = dtypes.parse(value)
    match value:
        case None:
            return AttributeValue(shape=shapes.to_wire(None))
        case str() if not any("\ud800" <= character <= "\udfff" for character in value):
            return AttributeValue(text=value)
        case np.generic() if kind != "tensor" and value.dtype.kind in "biuf":
            return to_wire(value.item())
        case np.ndarray() | np.generic():
            spec = TensorSpec(value.shape, value.dtype)
            data = value.astype(spec.dtype, copy=False).tobytes()
            return AttributeValue(tensor=AttributeValue.Tensor(spec=spec.to_wire(), data=data))
        case bool():
            return AttributeValue(flag=value)
        case int() if -(2**63) <= value < 2**63:
            return AttributeValue(integer=value)
        case float():
            return AttributeValue(real=value)
        case np.dtype() | type():
            return AttributeValue(dtype=dtypes.to_wire(dtypes.parse(value)))
        case list() | tuple() | range() if _depth < MAX_NESTING:
            items = [to_wire(item, kind if is_list else "", False, _depth + 1) for item in value]
            return AttributeValue(list=AttributeValue.List(items=items))
    raise InvalidArgument(
        f"{reprlib.repr(value)} is not a 64-bit int, a float, a bool, a string, a dtype, a shape, "
        "an array or a list of them"
    )


def from_wire(message: AttributeValue) -> Any:
    match kind := message.WhichOneof("value"):
        case None:
            raise InvalidArgument("it has no value")
        case "dtype":
            return dtypes.from_wire(message.dtype)
        case "shape":
            return shapes.from_wire(message.shape)
        case "list":
            return [from_wire(item) for item in message.list.items]
        case "tensor":
            return _array(TensorSpec.from_wire(message.tensor.spec), message.tensor.data)
    return getattr(message, kind)


def _array(spec: TensorSpec, data: bytes) -> Any:
    if len(data) != spec.nbytes:
        raise InvalidArgument(f"{spec} takes {spec.nbytes} bytes, but {len(data)} were sent")
    try:
        return np.frombuffer(data, spec.dtype).reshape(spec.known_shape)
    except ValueError:
        raise InvalidArgument(f"no array can be {spec}") from None
