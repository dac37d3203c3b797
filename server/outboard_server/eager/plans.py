"""Routines compiled for concrete arguments, once for all sessions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from outboard_proto.errors import Error
from outboard_proto.framing import Array
from outboard_proto.shapes import TensorSpec
from outboard_server import graphs
from outboard_server.access.rights import OWNER, Token
from outboard_server.compiler import Compiler
from outboard_server.eager.routines import Routine
from outboard_server.graphs import checks
from outboard_server.xla.backend import Backend
from outboard_server.xla.executables import Executable
from outboard_server.xla.options import options_for


@dataclass(frozen=True, eq=False, slots=True)
class Plan:
    executable: Executable
    failure: Callable[[Array], Error | None] | None
    """Reads the last output, if the program checks values."""


class Plans:
    """Thread-safe. A key holds all that a plan depends on, so sharing plans reveals nothing."""

    def __init__(self, compiler: Compiler, backend: Backend) -> None:
        self._compiler = compiler
        self._backend = backend

    def find(self, key: Hashable) -> Plan | None:
        found = self._compiler.cache.get(key)
        return found and Plan(*found)

    def make(
        self,
        key: Hashable,
        routine: Routine,
        specs: Sequence[TensorSpec],
        values: Mapping[int, Array],
        device_id: int,
        token: Token = OWNER,
        *,
        session: Hashable = None,
        cancelled: Future[None] | None = None,
    ) -> Plan:
        """Blocks while JAX traces and XLA compiles. The last three are `Compiler.compile`'s."""
        assert routine.graph is not None
        program = graphs.lower(
            routine.graph(specs), specs, values, self._backend.platform, routine.program_name
        )
        options = options_for(device_id, dict(program.compiler_options), self._backend)
        executable, _ = self._compiler.compile(
            program.module, options, token=token, session=session, cancelled=cancelled
        )
        reports = program.reports
        plan = Plan(executable, (lambda flags: checks.decode(reports, flags)) if reports else None)
        self._compiler.cache.put(key, executable, plan.failure)
        return plan
