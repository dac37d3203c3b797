"""Compiles each program once for all sessions."""

from __future__ import annotations

import hashlib
import threading
from concurrent.futures import Future
from dataclasses import dataclass

import cachetools

from outboard_proto import errors
from outboard_proto.v1.programs_pb2 import Compile
from outboard_server.xla.backend import Backend
from outboard_server.xla.executables import Executable, compile_program
from outboard_server.xla.options import Options
from outboard_server.xla.programs import read_program

CACHE_BYTES = 1 << 30
# Stands for the machine code and mappings of even the smallest executable.
_ENTRY_BYTES = 256 << 10


@dataclass(frozen=True)
class _Entry:
    executable: Executable
    source: bytes  # digest of the program as first sent, file names included


class Compiler:
    def __init__(self, backend: Backend) -> None:
        self.compilations = 0
        self._backend = backend
        self._lock = threading.Lock()
        self._underway: dict[bytes, Future[_Entry]] = {}
        self._cache = cachetools.LRUCache[bytes, _Entry](CACHE_BYTES, _size)

    def compile(
        self, code: bytes, options: Options, format: int = Compile.FORMAT_MLIR
    ) -> tuple[Executable, bytes]:
        """Return the executable, and its optimized program as this caller may see it.

        Blocks the calling thread and no other. Callers with the same program wait for one compile.
        """
        program = read_program(code, format)
        key = hashlib.sha256(program.key + options.serialized).digest()
        source = hashlib.sha256(code).digest()
        with self._lock:
            entry = self._cache.get(key)
            first = entry is None and key not in self._underway
            if entry is None:
                future = self._underway.setdefault(key, Future())
        if first:
            try:
                entry = _Entry(compile_program(program, options, self._backend), source)
            except errors.Error as error:
                future.set_exception(error)
                raise
            else:
                future.set_result(entry)
            finally:
                self._store(key, entry)
        elif entry is None:
            entry = future.result()
        assert entry is not None
        if entry.source == source:
            return entry.executable, entry.executable.optimized_program
        return entry.executable, entry.executable.anonymous_program()

    def _store(self, key: bytes, entry: _Entry | None) -> None:
        with self._lock:
            del self._underway[key]
            if entry is not None:
                self.compilations += 1
                self._cache[key] = entry


def _size(entry: _Entry) -> int:
    # Constants lie in the optimized program, in jaxlib's copy of it and on the device.
    return min(CACHE_BYTES, _ENTRY_BYTES + 3 * len(entry.executable.optimized_program))
