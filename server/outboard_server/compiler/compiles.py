"""Finds a program's executable in memory, in a compile that is under way, on disk, or anew."""

from __future__ import annotations

import hashlib
import logging
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field

from outboard_proto import errors
from outboard_proto.formats.compiling_pb2 import Built, Facts, Read
from outboard_proto.v1.programs_pb2 import Compile
from outboard_server.access.rights import OWNER, Token
from outboard_server.compiler import machine
from outboard_server.compiler.cache import ExecutableCache
from outboard_server.compiler.disk import DiskCache
from outboard_server.compiler.helper_handle import WATCH_SECONDS, IsWanted, check_wanted
from outboard_server.compiler.helper_pool import HelperPool
from outboard_server.compiler.jobs import Job, Product, require_kernels
from outboard_server.compiler.slots import Claim
from outboard_server.settings import Settings
from outboard_server.xla import ffi
from outboard_server.xla.backend import Backend
from outboard_server.xla.errors import translating
from outboard_server.xla.executables import Executable
from outboard_server.xla.limits import MAX_PROGRAM_BYTES
from outboard_server.xla.loader import Loader
from outboard_server.xla.options import Options
from outboard_server.xla.partitioning import Ask

FOLDER = "compile-cache"
_FLUSH_SECONDS = 5

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Origin:
    key: bytes  # empty if it is not to be cached
    source: bytes  # digest of the program as first sent, file names included
    kernels: tuple[str, ...]


_Entry = tuple[Executable, _Origin]


@dataclass
class _Underway:
    source: bytes
    interested: list[IsWanted]
    ended: threading.Event = field(default_factory=threading.Event)
    outcome: _Entry | errors.Error | None = None

    def is_wanted(self) -> bool:
        return any(is_wanted() for is_wanted in self.interested.copy())


class Compiler:
    """Thread-safe."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.compilations = 0  # by XLA
        self.memory_hits = 0  # waits for another caller's compile included
        self.disk_hits = 0
        self._backend = backend
        # A second process cannot open a TPU, and would take a GPU's memory and upset its autotuner.
        self._builds_in_helpers = backend.platform == "cpu"
        cpu_devices = len(backend.devices) if self._builds_in_helpers else 0
        self._helpers = HelperPool(settings, cpu_devices, backend.host_bytes)
        self._disk = DiskCache(settings.state_dir / FOLDER, settings.compile_cache)
        self._machine = machine.fingerprint(backend, settings.ffi)
        self._lock = threading.Lock()
        self._underway: dict[bytes, _Underway] = {}
        self.cache = ExecutableCache()
        self.loader = Loader(backend.platform, backend.host_bytes)

    def compile(
        self,
        code: bytes,
        options: Options,
        format: int = Compile.FORMAT_MLIR,
        ask: Ask | None = None,
        token: Token = OWNER,
        *,
        session: Hashable = None,
        is_wanted: IsWanted = lambda: True,
    ) -> tuple[Executable, bytes]:
        """Return the executable, and its optimized program as this caller may see it.

        Blocks the calling thread and no other. Callers with the same program wait for one compile.
        `session` tells a token's clients apart, so that each gets its share of the helpers. Once
        `is_wanted` is false for every caller, the compile stops with Cancelled. It is polled from
        any thread, and must take no lock.
        """
        if len(code) > MAX_PROGRAM_BYTES:
            raise errors.ResourceExhausted(
                f"the program has {len(code)} bytes, past the limit of {MAX_PROGRAM_BYTES}"
            )
        source = hashlib.sha256(code).digest()
        sent = source, format, hashlib.sha256(options.serialized).digest()
        entry = self._remembered(sent, token)
        while entry is None:
            read = Read(
                format=format,  # type: ignore[arg-type]
                platform=self._backend.platform,
                targets=sorted(ffi.operator_targets),
                options=options.serialized,
                device_ids=options.device_ids,
                replica_count=options.replica_count,
                partition_count=options.partition_count,
            )
            with self._helpers.lend(Claim(token.name, session), is_wanted) as helper:
                job = Job(
                    code, read, options, token, ask, helper, self._backend, self.loader, is_wanted
                )
                found = self._find_or_make(job, source, sent, is_wanted)
            entry = self._await(found, source, is_wanted) if isinstance(found, _Underway) else found
            if entry is not None and entry[1].key:
                # A program that is sent again, byte for byte, needs no helper to find its key.
                self.cache.put(sent, *entry)
        executable, origin = entry
        if origin.source == source:
            return executable, executable.optimized_program
        return executable, executable.anonymous_program()

    def close(self) -> None:
        """Finish writing the cache, and end the helpers."""
        self._disk.flush(_FLUSH_SECONDS)
        self._helpers.close()

    def _remembered(self, sent: Hashable, token: Token) -> _Entry | None:
        if (entry := self.cache.get(sent)) is None:
            return None
        require_kernels(token, entry[1].kernels)
        with self._lock:
            self.memory_hits += 1
        self._disk.touch(entry[1].key)
        return entry

    def _find_or_make(
        self, job: Job, source: bytes, sent: tuple[bytes, int, bytes], is_wanted: IsWanted
    ) -> _Entry | _Underway:
        """Returns another caller's compile, to wait for without a helper."""
        facts = job.read()
        if facts.has_partitioner_calls:  # it depends on code in that client, so is nobody else's
            return self._entry(self._build(job, is_wanted), facts, b"", source)
        key = hashlib.sha256(self._machine + facts.key + sent[-1]).digest()
        mine = _Underway(source, [is_wanted])
        with self._lock:
            found: _Entry | _Underway | None = self.cache.get(key)
            if found is not None:
                self.memory_hits += 1
            elif (found := self._underway.setdefault(key, mine)) is not mine:
                found.interested.append(is_wanted)
        if found is not mine:
            job.forget()
            self._disk.touch(key)
            return found
        try:
            entry = self._from_disk(key, job, facts) or self._anew(key, job, facts, mine)
            mine.outcome = entry
            return entry
        except errors.Error as error:
            mine.outcome = error.anew()  # its traceback would hold the program
            raise
        finally:
            with self._lock:
                del self._underway[key]
                if isinstance(mine.outcome, tuple) and mine.outcome[1].key:
                    self.cache.put(key, *mine.outcome)
            mine.ended.set()

    def _await(self, underway: _Underway, source: bytes, is_wanted: IsWanted) -> _Entry | None:
        """None means that this caller must try for itself."""
        while not underway.ended.wait(10 * WATCH_SECONDS):
            check_wanted(is_wanted)
        outcome = underway.outcome
        if isinstance(outcome, tuple):
            with self._lock:
                self.memory_hits += 1
            return outcome
        # XLA's errors quote file names, which are only for a caller that sent the same ones.
        if outcome is None or underway.source != source or isinstance(outcome, errors.Cancelled):
            return None
        raise errors.from_code(outcome.code, str(outcome))

    def _from_disk(self, key: bytes, job: Job, facts: Facts) -> _Entry | None:
        if (stored := self._disk.read(key)) is None:
            return None
        built = Built.FromString(stored[0])
        try:
            product = job.load(built.description, *stored[1:])
        except errors.ResourceExhausted:
            job.forget()
            raise
        except errors.Error as error:
            _log.warning("compiling again what the cache holds, since %r", str(error))
            return None
        job.forget()
        with self._lock:
            self.disk_hits += 1
        return self._entry(product, facts, key, built.source)

    def _anew(self, key: bytes, job: Job, facts: Facts, underway: _Underway) -> _Entry:
        product = self._build(job, underway.is_wanted)
        entry = self._entry(product, facts, b"" if product.is_provisional else key, underway.source)
        if product.serialized is not None:
            built = Built(description=product.description, source=underway.source)
            stored = built.SerializeToString(), product.optimized_program, product.serialized
            self._disk.write(key, stored)
        return entry

    def _build(self, job: Job, is_wanted: IsWanted) -> Product:
        product = job.build_in_helper(is_wanted) if self._builds_in_helpers else None
        product = product or job.build_in_server(self._count_compilation)
        self._count_compilation()
        return product

    def _count_compilation(self) -> None:
        with self._lock:
            self.compilations += 1

    def _entry(self, product: Product, facts: Facts, key: bytes, source: bytes) -> _Entry:
        with translating():
            executable = Executable(
                product.instance,
                facts,
                product.description,
                product.optimized_program,
                self._backend,
                product.footprint,
                product.load_again,
                None if product.serialized is None else self.loader,
            )
        return executable, _Origin(key, source, tuple(facts.kernels))
