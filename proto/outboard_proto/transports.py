"""The socket and shared-memory transports, which take over a gRPC call's frames.

A record is a header, a message without its `data` field, and then that data. The message comes
first, so that the reader can ask where the data belongs and receive it there. See `LaneOffer`.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import select
import socket
import ssl
import struct
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from outboard_proto import framing
from outboard_proto.errors import InvalidArgument, ResourceExhausted
from outboard_proto.framing import Array, Data, Parts, Placer, RawFrame
from outboard_proto.spinning import Spinner
from outboard_proto.v1.outboard_pb2 import Batch

NAMES = ("local", "tcp")
"""The best first."""
SIBLING_SUFFIX = ".lane"
SECRET_BYTES = 32
SWITCH = Batch(switch_to_lane=True).SerializeToString()
"""The same bytes in either direction."""

HEADER = struct.Struct("<III")
"""The sizes of the message and of the data, and the data's slot, or 0 if it follows."""
SLOTS = 8
"""In each direction."""
SEGMENT_BYTES = mmap.PAGESIZE + 2 * SLOTS * framing.CHUNK_BYTES
"""A page in which byte N is 1 until slot N has been read, the client's slots, and the server's."""

_SMALL_BYTES = 16 << 10
_LARGEST_ENCRYPTED = 64 << 10
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


def tune(sock: socket.socket) -> None:
    """The probes keep a firewall from forgetting an idle TCP transport, and tell if it has."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def read_secret(sock: socket.socket) -> bytes:
    """Shorter if the other end has closed."""
    secret = b""
    while len(secret) < SECRET_BYTES and (more := sock.recv(SECRET_BYTES - len(secret))):
        secret += more
    return secret


class SocketTransport:
    """One thread sends and one receives. Both get an OSError once the transport has broken.

    The socket closes with the last reference to this, so never under a thread that uses it.
    """

    name = "tcp"
    largest_frame = framing.MAX_FRAME_BYTES
    """A larger one is better sent over gRPC."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.settimeout(None)
        self._unread = b""
        readable = select.poll()
        readable.register(sock, select.POLLIN)
        self._spinner = Spinner(functools.partial(readable.poll, 0))
        # This keeps the collector from reaching the socket first, which would warn of it.
        weakref.finalize(self, sock.close).atexit = False

    def __del__(self) -> None:
        self.socket.close()  # sessions end after the exit handlers, when `finalize` does nothing

    def send(self, frame: RawFrame) -> None:
        if isinstance(frame, bytes) and len(frame) <= _SMALL_BYTES:
            self.write([HEADER.pack(len(frame), 0, 0) + frame])
            return
        with frame.guard if isinstance(frame, Parts) else contextlib.nullcontext():
            message, data = framing.take_apart(frame)
            slot = self._stow(data)
        head = HEADER.pack(len(message), len(data), slot) + message
        self.write([head] if slot else [head, data])

    def receive(self, place: Placer | None = None) -> RawFrame:
        unread = self._unread
        while len(unread) < HEADER.size:
            if not (more := self._read_some()):
                raise ConnectionResetError("the other end has closed")
            unread += more
        message_size, data_size, slot = HEADER.unpack_from(unread)
        if (size := message_size + data_size) > framing.MAX_FRAME_BYTES:
            raise ResourceExhausted(
                f"a message has {size} bytes, past the limit of {framing.MAX_FRAME_BYTES}"
            )
        if (end := HEADER.size + message_size) <= len(unread):
            message, self._unread = unread[HEADER.size : end], unread[end:]
        else:
            self._unread = unread[HEADER.size :]
            message = bytes(self._fill(np.empty(message_size, np.uint8).data))
        if not data_size:
            return message
        room = (place and place(message, data_size)) or np.empty(data_size, np.uint8).data
        return Parts(message, self._collect(slot, room) if slot else self._fill(room))

    def shut(self) -> None:
        """From any thread, without blocking: release those that wait, here and at the other end."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)  # beneath TLS, if any

    def disown(self) -> None:
        """In a forked child: let go of the transport without touching it."""
        with Path(os.devnull).open() as nothing:
            os.dup2(nothing.fileno(), self.socket.fileno(), inheritable=False)

    def _fill(self, room: memoryview) -> memoryview:
        filled = min(len(self._unread), len(room))
        room[:filled], self._unread = self._unread[:filled], self._unread[filled:]
        while filled < len(room):
            if not (count := self._read_into(room[filled:])):
                raise ConnectionResetError("the other end has closed within a message")
            filled += count
        return room

    def _stow(self, data: Data) -> int:
        return 0

    def _collect(self, slot: int, room: memoryview) -> memoryview:
        raise InvalidArgument(f"a message names slot {slot}, but this lane has no shared memory")

    def write(self, pieces: Sequence[Data]) -> None:
        sent = self.socket.sendmsg(pieces, (), _NO_SIGPIPE)
        for piece in pieces:
            if sent < len(piece):  # a signal came
                self.socket.sendall(memoryview(piece)[sent:], _NO_SIGPIPE)
            sent = max(sent - len(piece), 0)

    def _read_some(self) -> bytes:
        self._spinner.spin()
        data = self.socket.recv(_SMALL_BYTES)
        self._spinner.woke()
        return data

    def _read_into(self, room: memoryview) -> int:
        return self.socket.recv_into(room, 0, socket.MSG_WAITALL)


class TlsTransport(SocketTransport):
    """OpenSSL lets only one thread at a time use a connection, so neither waits inside it."""

    # `ssl` takes a call, and the GIL, for every 16 KiB.
    largest_frame = _LARGEST_ENCRYPTED

    def __init__(self, sock: socket.socket) -> None:
        assert isinstance(sock, ssl.SSLSocket)
        super().__init__(sock)
        sock.setblocking(False)
        self._pending = sock.pending
        self._lock = threading.Lock()

    def write(self, pieces: Sequence[Data]) -> None:
        left = memoryview(b"".join(pieces))
        while left:
            try:
                with self._lock:
                    left = left[self.socket.send(left) :]
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
                self._wait(select.POLLOUT)

    def _read_some(self) -> bytes:
        return self._decrypt(_SMALL_BYTES)

    def _read_into(self, room: memoryview) -> int:
        data = self._decrypt(min(len(room), _SMALL_BYTES))
        room[: len(data)] = data
        return len(data)

    def _decrypt(self, size: int) -> bytes:
        while True:
            with self._lock:
                is_pending = self._pending()
            if not is_pending:
                self._wait(select.POLLIN)
            with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError), self._lock:
                return self.socket.recv(size)

    def _wait(self, event: int) -> None:
        poll = select.poll()
        poll.register(self.socket, event)
        poll.poll()


class SharedMemoryTransport(SocketTransport):
    """Data passes through slots of shared memory, or through the socket while none is free.

    The other end can rewrite the segment at any time. So it holds only data, which is copied out
    once, and for each slot a byte that says whether it is taken.
    """

    name = "local"

    def __init__(self, sock: socket.socket, segment: int, is_server: bool) -> None:
        super().__init__(sock)
        self._memory = mmap.mmap(segment, SEGMENT_BYTES)
        up, down = range(1, SLOTS + 1), range(SLOTS + 1, 2 * SLOTS + 1)
        self._own, self._theirs = (down, up) if is_server else (up, down)

    def disown(self) -> None:
        super().disown()
        with contextlib.suppress(BufferError):  # the fork came in the middle of a copy
            self._memory.close()

    def _stow(self, data: Data) -> int:
        if not 0 < len(data) <= framing.CHUNK_BYTES:
            return 0
        # The first free one, so that few pages are ever touched and those stay in the cache.
        slot = self._memory.find(b"\0", self._own.start, self._own.stop)
        if slot < 0:
            return 0
        self._memory[slot] = 1
        np.copyto(self._slot(slot, len(data)), np.frombuffer(data, np.uint8))
        return slot

    def _collect(self, slot: int, room: memoryview) -> memoryview:
        if slot not in self._theirs or len(room) > framing.CHUNK_BYTES:
            raise InvalidArgument(
                f"a message names {len(room)} bytes in slot {slot}: no such place"
            )
        np.copyto(np.frombuffer(room, np.uint8), self._slot(slot, len(room)))
        self._memory[slot] = 0
        return room

    def _slot(self, slot: int, size: int) -> Array:
        start = mmap.PAGESIZE + (slot - 1) * framing.CHUNK_BYTES
        return np.frombuffer(self._memory, np.uint8, size, start)
