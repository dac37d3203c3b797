"""Compiles each program once for all sessions."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass

import cachetools

from outboard_proto import errors
from outboard_proto.v1.programs_pb2 import Compile
from outboard_server.rights import OWNER, Token
from outboard_server.settings import Settings
from outboard_server.xla.backend import Backend
from outboard_server.xla.errors import translate
from outboard_server.xla.executables import Executable, compile_program
from outboard_server.xla.instances import Instance
from outboard_server.xla.options import Options
from outboard_server.xla.partitioning import Ask, asking_client
from outboard_server.xla.programs import Program, read_program

CACHE_BYTES = 1 << 30
# Stands for the machine code and mappings of even the smallest executable.
_ENTRY_BYTES = 256 << 10


@dataclass(frozen=True)
class _Entry:
    executable: Executable
    source: bytes  # digest of the program as first sent, file names included


class Compiler:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.compilations = 0
        self._backend = backend
        self._lock = threading.Lock()
        self._underway: dict[bytes, Future[_Entry]] = {}
        self._cache = cachetools.LRUCache[bytes, _Entry](CACHE_BYTES, _size)

    def compile(
        self,
        code: bytes,
        options: Options,
        format: int = Compile.FORMAT_MLIR,
        ask: Ask | None = None,
        token: Token = OWNER,
    ) -> tuple[Executable, bytes]:
        """Return the executable, and its optimized program as this caller may see it.

        Blocks the calling thread and no other. Callers with the same program wait for one compile.
        """
        program = read_program(code, format)
        source = hashlib.sha256(code).digest()

        def compile_once(program: Program) -> Instance:
            with (
                asking_client(program, ask) if ask and program.partitioner_calls else nullcontext()
            ):
                instance = compile_program(program, options, self._backend)
            with self._lock:
                self.compilations += 1
            return instance

        def build() -> _Entry:
            instance = compile_once(program)
            try:
                executable = Executable(
                    instance,
                    program,
                    options,
                    self._backend,
                    lambda: compile_once(read_program(code, format)),
                )
            except Exception as error:
                raise translate(error) from None
            return _Entry(executable, source)

        if not program.partitioner_calls:
            entry = self._shared(hashlib.sha256(program.key + options.serialized).digest(), build)
        elif ask is None:
            raise errors.InvalidArgument("the program needs a client to partition it")
        else:  # the result depends on code in that client, so it is nobody else's
            entry = build()
        if entry.source == source:
            return entry.executable, entry.executable.optimized_program
        return entry.executable, entry.executable.anonymous_program()

    def _shared(self, key: bytes, build: Callable[[], _Entry]) -> _Entry:
        mine = Future[_Entry]()
        with self._lock:
            if (entry := self._cache.get(key)) is not None:
                return entry
            future = self._underway.setdefault(key, mine)
        if future is mine:
            try:
                future.set_result(entry := build())
            except Exception as error:
                future.set_exception(error)
            with self._lock:
                del self._underway[key]
                if entry is not None:
                    self._cache[key] = entry
        return future.result()


def _size(entry: _Entry) -> int:
    # Constants lie in the optimized program, in jaxlib's copy of it and on the device.
    return min(CACHE_BYTES, _ENTRY_BYTES + 3 * len(entry.executable.optimized_program))
