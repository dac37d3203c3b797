"""Packing queued commands into one frame."""

from __future__ import annotations

from outboard_proto import framing
from outboard_proto.v1.outboard_pb2 import Batch, Command, Empty

MAX_COMMANDS = 256
MAX_RELEASES = 1 << 16


class OpenBatch:
    def __init__(self, sequence: int) -> None:
        self.end = sequence
        self.ticket = 0
        self.is_full = False
        self._batch = Batch(sequence=sequence)
        self._commands = self._batch.commands
        self._limit = sequence + MAX_COMMANDS
        self._pieces: list[bytes] = []
        self._size = 0
        self._released: list[int] = []

    def release(self, ids: list[int]) -> None:
        """They ride on the next command, so that its outputs can take their memory."""
        self._released += ids
        self._size += 8 * len(ids)
        self.is_full = self._size >= framing.CHUNK_BYTES

    def add(self, command: Command, data: bytes = b"") -> None:
        self._commands.append(command)
        if self._released:
            self._commands[-1].release.extend(self._released)
            self._released = []
        if data:
            self._pieces.append(data)
            self._size += len(data)
        self.end += 1
        self.is_full = self.end >= self._limit or self._size >= framing.CHUNK_BYTES

    def encode(self) -> bytes:
        """Empty if there is nothing to send."""
        if self._released:
            self.add(Command(nothing=Empty()))
        return framing.encode(self._batch, self._pieces) if self._commands else b""
