"""The server's ops as it lists them, and how a call's arguments map to one's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from outboard_proto import attributes, dtypes
from outboard_proto.dtypes import DType
from outboard_proto.v1.operations_pb2 import OpSignature


@dataclass(frozen=True)
class Input:
    name: str
    dtypes: tuple[DType, ...]
    """Empty allows all."""
    group: str
    """Inputs of one group share a dtype."""
    is_list: bool
    is_static: bool
    """Its value decides shapes. The attribute of its name may stand in for it."""


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: str
    is_list: bool
    required: bool
    has_default: bool
    default: Any
    allowed: tuple[Any, ...]

    def __str__(self) -> str:
        text = f"{self.name}: {f'list({self.kind})' if self.is_list else self.kind}"
        if self.has_default:
            return f"{text} = {self.default if self.kind == 'dtype' else repr(self.default)}"
        return text if self.required else f"{text} (optional)"


class Signature:
    """One op: its `inputs`, `attributes` and `outputs`."""

    def __init__(self, message: OpSignature) -> None:
        self.name, self.family, self.summary = message.name, message.family, message.summary
        self.stateful = message.stateful
        self.inputs = tuple(
            Input(
                entry.name,
                tuple(map(dtypes.from_wire, entry.dtypes)),
                entry.group,
                entry.is_list,
                entry.is_static,
            )
            for entry in message.inputs
        )
        self.attributes = {entry.name: _attribute(entry) for entry in message.attributes}
        self.outputs = tuple(message.outputs)
        self._count_attribute, self._count_input = message.count_attribute, message.count_input
        self.returns_list = bool(
            self._count_attribute or self._count_input or len(self.outputs) > 1
        )
        self.input_names = frozenset(entry.name for entry in self.inputs)

    def __repr__(self) -> str:
        inputs = [entry.name + "..." * entry.is_list for entry in self.inputs]
        parts = ", ".join([*inputs, *map(str, self.attributes.values())])
        return f"{self.name}({parts}) -> ({', '.join(self.outputs)})"

    def count_outputs(self, given: Mapping[str, Any], input_count: int) -> int | None:
        """None if the attributes do not say."""
        if self._count_attribute:
            count = given.get(self._count_attribute)
            return count.__index__() if hasattr(count, "__index__") else None  # type: ignore[union-attr]
        return input_count if self._count_input else len(self.outputs)

    def assign(
        self, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> list[tuple[Input | None, Any]]:
        """Pair each operand with its input, in order, and take the named ones out of `keywords`.

        A list input's tensors come in one list or one by one. What is too much is paired with
        None, for the server to refuse.
        """
        rest, pairs = list(arguments), list[tuple[Input | None, Any]]()
        for index, entry in enumerate(self.inputs):
            if entry.name in keywords:
                given = keywords.pop(entry.name)
                values = given if entry.is_list and isinstance(given, list | tuple) else [given]
            elif not entry.is_list:
                values, rest = rest[:1], rest[1:]
            elif rest and isinstance(rest[0], list | tuple):
                values = rest.pop(0)
            else:
                later = sum(each.name not in keywords for each in self.inputs[index + 1 :])
                count = max(len(rest) - later, 0)
                values, rest = rest[:count], rest[count:]
            pairs += [(entry, value) for value in values]
        return pairs + [(None, value) for value in rest]


def _attribute(message: OpSignature.Attribute) -> Attribute:
    has_default = message.HasField("default_value")
    return Attribute(
        name=message.name,
        kind=message.kind,
        is_list=message.is_list,
        required=message.required,
        has_default=has_default,
        default=attributes.from_wire(message.default_value) if has_default else None,
        allowed=tuple(map(attributes.from_wire, message.allowed)),
    )
