"""Floor: a blocking Python socket (sendall / recv_into) with NumPy behind it.

The fused rtt is a plain ping-pong. With reuse=True, each side receives into one
kept buffer, which takes page faults out of the bulk figures.
"""

from __future__ import annotations

import contextlib
import functools
import math
import socket
import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np

from peers.handles import Handle, Handles
from peers.interface import Array, Peer
from peers.servers import HOST, free_port, module_server

PUT, GET, ADD, WAIT, FUSED = range(5)
HEADER = struct.Struct("<4q")  # opcode, source key, result key or length, dead key count
INLINE_BYTES = 1 << 16

Remote = tuple[Handle, tuple[int, ...]]


def _allocator(reuse: bool) -> Callable[[int], Array]:
    def fresh(count: int) -> Array:
        return np.empty(count, np.float32)

    kept = functools.cache(fresh)
    return lambda count: kept(count) if reuse and count * 4 > INLINE_BYTES else fresh(count)


def _fill(sock: socket.socket, view: memoryview) -> None:
    while view:
        count = sock.recv_into(view)
        if not count:
            raise EOFError
        view = view[count:]


class Client(Peer[Remote]):
    packages = ("numpy",)

    def __init__(self, reuse: bool = False) -> None:
        self._reuse = reuse
        self._allocate = _allocator(reuse)
        self._port = free_port()
        self._handles = Handles()

    def serve(self, scratch: Path) -> contextlib.AbstractContextManager[int]:
        return module_server(__name__, self._port, scratch, str(int(self._reuse)))

    def connect(self) -> None:
        self._sock = socket.create_connection((HOST, self._port))
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self) -> None:
        self._sock.close()

    def _send(self, opcode: int, key: int, other: int = 0, tail: bytes = b"") -> None:
        dead = self._handles.take_dead()
        header = HEADER.pack(opcode, key, other, len(dead))
        self._sock.sendall(header + struct.pack(f"<{len(dead)}q", *dead) + tail)

    def _fetch(self, opcode: int, handle: Remote) -> Array:
        self._send(opcode, handle[0].key)
        count = math.prod(handle[1])
        result = self._allocate(count)
        _fill(self._sock, result.data.cast("B"))
        return result.reshape(handle[1])

    def put(self, value: Array) -> Remote:
        handle = self._handles.new()
        if value.nbytes <= INLINE_BYTES:
            self._send(PUT, handle.key, value.size, value.tobytes())
        else:
            self._send(PUT, handle.key, value.size)
            self._sock.sendall(value.data.cast("B"))
        self._sock.recv(1)
        return handle, value.shape

    def get(self, handle: Remote) -> Array:
        return self._fetch(GET, handle)

    def add_one(self, handle: Remote) -> Remote:
        result = self._handles.new()
        self._send(ADD, handle[0].key, result.key)
        return result, handle[1]

    def wait(self, handle: Remote) -> None:
        self._send(WAIT, handle[0].key)
        self._sock.recv(1)

    def fused(self) -> Callable[[Remote], Array]:
        return functools.partial(self._fetch, FUSED)


def serve_forever(port: int, reuse: str) -> None:
    with socket.create_server((HOST, port)) as listener:
        sock, _ = listener.accept()
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    reader, allocate, one = sock.makefile("rb"), _allocator(reuse == "1"), np.float32(1)
    table: dict[int, Array] = {}
    while header := reader.read(HEADER.size):
        opcode, key, other, dead = HEADER.unpack(header)
        for dead_key in struct.unpack(f"<{dead}q", reader.read(8 * dead)):
            del table[dead_key]
        if opcode == ADD:
            table[other] = table[key] + one
        elif opcode == GET:
            sock.sendall(table[key].data)
        elif opcode == FUSED:
            sock.sendall((table[key] + one).data)
        else:
            if opcode == PUT:
                table[key] = allocate(other)
                reader.readinto(table[key].data.cast("B"))
            sock.sendall(b".")
