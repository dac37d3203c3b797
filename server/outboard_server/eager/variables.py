"""The server's variables. No I/O; any thread may call the store."""

from __future__ import annotations

import reprlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outboard_proto.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from outboard_proto.shapes import TensorSpec
from outboard_server.tensors import Buffer, Memory, TensorType

MAX_VARIABLES = 1 << 18
"""Named ones, on the whole server."""


class Key(NamedTuple):
    container: str
    name: str
    private: object = None
    """Tells apart the variables that have no name."""

    def __str__(self) -> str:
        if self.private:
            return "a private variable"
        where = f" in container {reprlib.repr(self.container)}" if self.container else ""
        return f"variable {reprlib.repr(self.name)}{where}"


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """Never changed and never donated, so a reference to it is a snapshot."""

    type: TensorType
    buffer: Buffer
    declared: TensorSpec


@dataclass(eq=False, slots=True)
class Handle:
    """One session's view of a variable."""

    key: Key
    spec: TensorSpec
    memory: Memory
    ended: bool = False
    """The variable was private, and its id has been released."""

    def check(self, spec: TensorSpec | None) -> None:
        if spec is not None and not self.spec.admits(spec):
            raise InvalidArgument(f"{self.key} is {self.spec}, which {spec} does not fit")

    def readable(self, value: Value | None) -> Value:
        if value is None:
            raise FailedPrecondition(f"{self.key} has no value: it is unassigned or was deleted")
        self.check(value.type.spec)
        return value


class VariableStore:
    """Updates are optimistic: compute from a snapshot, then commit unless someone else has.

    Nothing is locked while a session computes, so no session can stall another.
    """

    def __init__(self) -> None:
        self.device_bytes = 0
        self._values: dict[Key, Value] = {}
        self._named = 0
        self._lock = threading.Lock()

    def snapshot(self, handles: Sequence[Handle]) -> list[Value]:
        with self._lock:
            return [handle.readable(self._values.get(handle.key)) for handle in handles]

    def commit(
        self, read: Mapping[Key, Value], writes: Sequence[tuple[Handle, TensorType, Buffer]]
    ) -> bool:
        """Write all, or nothing if a value in `read` has been replaced."""
        with self._lock:
            if any(self._values.get(key) is not value for key, value in read.items()):
                return False
            values = {
                handle.key: self._checked(handle, type, buffer)
                for handle, type, buffer in writes
                if not handle.ended
            }
            new = sum(not key.private and key not in self._values for key in values)
            if self._named + new > MAX_VARIABLES:
                raise ResourceExhausted(f"the server has its limit of {MAX_VARIABLES} variables")
            for key, value in values.items():
                self._remove(key)
                self._values[key] = value
                self._named += not key.private
                self.device_bytes += value.type.device_bytes
            return True

    def delete(self, key: Key) -> None:
        with self._lock:
            self._remove(key)

    def named(self) -> list[tuple[Key, Value]]:
        with self._lock:
            return [(key, value) for key, value in self._values.items() if not key.private]

    def _checked(self, handle: Handle, type: TensorType, buffer: Buffer) -> Value:
        handle.check(type.spec)
        old = self._values.get(handle.key)
        declared = handle.spec if old is None else old.declared
        if type.spec is not None and not declared.admits(type.spec):
            raise InvalidArgument(
                f"{handle.key} was made as {declared}, which {type.spec} does not fit; "
                "delete it first"
            )
        return Value(type, buffer, declared)

    def _remove(self, key: Key) -> None:
        if (old := self._values.pop(key, None)) is not None:
            self._named -= not key.private
            self.device_bytes -= old.type.device_bytes
