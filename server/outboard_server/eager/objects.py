"""What a session's ids name besides tensors: traces, functions, variables and checkpoints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

from outboard_proto.errors import Error, InvalidArgument, NotFound, ResourceExhausted

LIMITS = {"trace": 64, "function": 4096, "variable": 1 << 18, "checkpoint": 256, "snapshot": 256}
MAX_FAILED = 1024
MAX_NAME_LENGTH = 1024

T = TypeVar("T")


class Objects:
    """An id holds its object, None while that is being made, or the error that prevented it."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[str, Any]] = {}
        self._counts: Counter[str] = Counter()

    def claim(self, id: int) -> None:
        """An id in use leaves the stream ambiguous, so this error must end the session."""
        if id in self._entries:
            raise InvalidArgument(f"id {id} is already in use")

    def add(self, id: int, kind: str, value: Any = None) -> None:
        if self._counts[kind] >= LIMITS[kind]:
            raise ResourceExhausted(f"a session has at most {LIMITS[kind]} {kind}s at a time")
        self._counts[kind] += 1
        self._entries[id] = kind, value

    def add_failed(self, id: int, error: Error) -> None:
        """Keep the error of a command that has no reply, for the commands that use its id."""
        if self._counts["failed"] < MAX_FAILED:
            self._counts["failed"] += 1
            self._entries[id] = "failed", error.with_traceback(None)

    def fill(self, id: int, kind: str, value: Any) -> bool:
        """Unless the client has given up on it."""
        if is_awaited := self._entries.get(id) == (kind, None):
            self._entries[id] = kind, value
        return is_awaited

    def abandon(self, id: int) -> None:
        """Free an id whose object could not be made."""
        if id in self._entries and self._entries[id][1] is None:
            self.release([id])

    def get(self, id: int, kind: str, type: type[T]) -> T:
        _, value = self._entries.get(id, ("", None))
        if isinstance(value, Error):
            raise value.__class__(*value.args)
        if not isinstance(value, type):
            raise NotFound(f"no {kind} has id {id}; was it released?")
        return value

    def release(self, ids: Iterable[int]) -> list[Any]:
        """Return the objects that these ids held."""
        if self._entries.keys().isdisjoint(ids):
            return []
        dropped = [entry for id in ids if (entry := self._entries.pop(id, None))]
        self._counts.subtract(kind for kind, _ in dropped)
        return [value for _, value in dropped]

    def clear(self) -> None:
        self._entries.clear()


def check_name(what: str, name: str) -> str:
    if len(name) > MAX_NAME_LENGTH:
        raise InvalidArgument(
            f"{what} has at most {MAX_NAME_LENGTH} characters, but this one has {len(name)}"
        )
    return name
