"""Floor for bulk data: grpcio streams of raw bytes, with no protobuf and NumPy behind them.

Each side receives into one new array. grpcio sends only `bytes`, so each chunk is copied once on
its way out, as it must be in any Python program.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from peers.handles import Handle, Handles
from peers.interface import Array, Peer
from peers.servers import HOST, free_port, module_server

Remote = tuple[Handle, int]  # a vector and its length

_DEFAULT = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
OPTIONS = {
    "default": _DEFAULT,
    "wide": [
        *_DEFAULT,
        ("grpc.http2.max_frame_size", (1 << 24) - 1),
        ("grpc.http2.lookahead_bytes", 1 << 23),
        ("grpc.http2.bdp_probe", 0),
    ],
}


def _pack(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}q", *numbers)


def _unpack(message: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(message) // 8}q", message)


def _split(value: Array, chunk_bytes: int) -> Iterator[bytes]:
    data = value.data.cast("B")
    for start in range(0, len(data), chunk_bytes):
        yield bytes(data[start : start + chunk_bytes])


def _join(chunks: Iterable[bytes], length: int) -> Array:
    value = np.empty(length, np.float32)
    rest = value.data.cast("B")
    for chunk in chunks:
        rest[: len(chunk)] = chunk
        rest = rest[len(chunk) :]
    return value


class Client(Peer[Remote]):
    packages = ("grpcio",)

    def __init__(self, chunk_bytes: int, options: str) -> None:
        self._chunk_bytes, self._options = chunk_bytes, options
        self._port = free_port()
        self._handles = Handles()

    def serve(self, scratch: Path) -> contextlib.AbstractContextManager[int]:
        return module_server(__name__, self._port, scratch, self._options)

    def connect(self) -> None:
        self._channel = grpc.insecure_channel(f"{HOST}:{self._port}", OPTIONS[self._options])
        self._put: Any = self._channel.stream_unary("/Bare/put")
        self._get: Any = self._channel.unary_stream("/Bare/get")
        self._add_one: Any = self._channel.unary_unary("/Bare/add_one")

    def close(self) -> None:
        self._channel.close()

    def put(self, value: Array) -> Remote:
        handle = self._handles.new()
        header = _pack(handle.key, value.size)
        self._put(itertools.chain([header], _split(value, self._chunk_bytes)))
        return handle, value.size

    def get(self, handle: Remote) -> Array:
        return _join(self._get(_pack(handle[0].key, self._chunk_bytes)), handle[1])

    def add_one(self, handle: Remote) -> Remote:
        result = self._handles.new()
        self._add_one(_pack(handle[0].key, result.key, *self._handles.take_dead()))
        return result, handle[1]

    def wait(self, handle: Remote) -> None:
        """Every call has ended when it returns."""


def serve_forever(port: int, options: str) -> None:
    table: dict[int, Array] = {}

    def put(messages: Iterator[bytes], _: object) -> bytes:
        key, length = _unpack(next(messages))
        table[key] = _join(messages, length)
        return b""

    def get(message: bytes, _: object) -> Iterator[bytes]:
        key, chunk_bytes = _unpack(message)
        return _split(table[key], chunk_bytes)

    def add_one(message: bytes, _: object) -> bytes:
        key, result, *dead = _unpack(message)
        for dead_key in dead:
            del table[dead_key]
        table[result] = table[key] + np.float32(1)
        return b""

    methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "put": grpc.stream_unary_rpc_method_handler(put),
        "get": grpc.unary_stream_rpc_method_handler(get),
        "add_one": grpc.unary_unary_rpc_method_handler(add_one),
    }
    handler = grpc.method_handlers_generic_handler("Bare", methods)
    server = grpc.server(ThreadPoolExecutor(1), [handler], options=OPTIONS[options])
    server.add_insecure_port(f"{HOST}:{port}")
    server.start()
    server.wait_for_termination()
