"""Packing queued commands into one frame."""

from __future__ import annotations

from collections.abc import Iterator

from outboard_proto import errors, framing
from outboard_proto.replay import Acks
from outboard_proto.v1.outboard_pb2 import Batch, Command, Empty
from outboard_proto.v1.transfers_pb2 import Fail

MAX_COMMANDS = 256
MAX_RELEASES = 1 << 16
MAX_COMMAND_BYTES = framing.MAX_FRAME_BYTES - (2 << 20)  # which leaves room for data and releases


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
        """They are sent with the next command, so that its outputs can take their memory."""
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

    def encode(self, acks: Acks) -> bytes:
        """Empty if there is nothing to send."""
        if self._released:
            self.add(Command(nothing=Empty()))
        if not self._commands:
            return b""
        self._batch.received = acks.report()
        return framing.encode(self._batch, self._pieces)

    def one_by_one(self) -> Iterator[tuple[int, bytes]]:
        """For a batch that is too large: each command's own frame, and the count after it.

        A command that is too large by itself fails its result.
        """
        pairs = framing.with_data(self._commands, memoryview(b"".join(self._pieces)))
        for end, (command, data) in enumerate(pairs, self._batch.sequence + 1):
            frame = framing.encode(Batch(commands=[command]), [data])
            if len(frame) > framing.MAX_FRAME_BYTES:
                if command.execute.completion:  # which no other command would answer
                    raise too_large(command)
                fail = Fail(failure=errors.to_wire(too_large(command)))
                stand_in = Command(id=command.id, release=command.release, fail=fail)
                frame = framing.encode(Batch(commands=[stand_in]))
            yield end, frame


def too_large(command: Command) -> errors.Error:
    return errors.ResourceExhausted(
        f"a command has {command.ByteSize()} bytes apart from its arrays, past the limit of "
        f"{MAX_COMMAND_BYTES}; pass large values as tensors"
    )
