"""A few byte strings as one record, on a worker's socket or in a cache entry."""

from __future__ import annotations

import socket
import struct
from collections.abc import Sequence
from typing import IO

from google.protobuf.message import Message

_COUNT = 3
_LENGTHS = struct.Struct(f"<{_COUNT}Q")


def pack(parts: Sequence[bytes]) -> list[bytes]:
    """The pieces to write, in order. Parts that are left out are empty."""
    return [_LENGTHS.pack(*map(len, parts), *[0] * (_COUNT - len(parts))), *parts]


def unpack(file: IO[bytes], most_bytes: int) -> list[bytes]:
    """Raises EOFError unless a whole record of at most `most_bytes` follows."""
    lengths = _LENGTHS.unpack(_read(file, _LENGTHS.size))
    if sum(lengths) > most_bytes:
        raise EOFError
    return [_read(file, length) for length in lengths]


def _read(file: IO[bytes], length: int) -> bytes:
    if len(data := file.read(length)) < length:
        raise EOFError
    return data


class RecordSocket:
    """One end of the socket between the server and a worker, who take turns to speak.

    multiprocessing's Connection takes over twice as long for a large program.
    """

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._reader = end.makefile("rb")

    def send(self, message: Message, *data: bytes) -> None:
        lengths, first, *others = pack([message.SerializeToString(), *data])
        for piece in (lengths + first, *filter(None, others)):
            self.socket.sendall(piece)

    def receive(self) -> list[bytes]:
        """A serialized message, and the two parts beside it."""
        return unpack(self._reader, _COUNT << 31)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()
