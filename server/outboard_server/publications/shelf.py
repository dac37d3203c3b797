"""Keeps the variable store and the persisted files in step."""

from __future__ import annotations

import contextlib
import threading

from outboard_proto.errors import FailedPrecondition, ResourceExhausted
from outboard_server.eager.variables import Container, Place, VariableStore
from outboard_server.memory.pools import Pools
from outboard_server.publications.archive import Archive
from outboard_server.publications.checkpoints import AttachedCheckpoints
from outboard_server.settings import Settings
from outboard_server.xla.backend import Backend

MAX_PERSISTED = 256
"""Containers of one token. After a restart, each keeps a file open until it has been loaded."""


class Shelf:
    """Thread-safe. Its methods block on the disk."""

    def __init__(
        self, variables: VariableStore, backend: Backend, pools: Pools, settings: Settings
    ) -> None:
        self.checkpoints = AttachedCheckpoints(backend)
        self.archive = Archive(settings.state_dir / "variables", backend, pools)
        self._variables = variables
        self._keeps_state = not settings.state_is_temporary
        self._lock = threading.Lock()
        self._persisted: set[Place] = set()
        for place, container in self.archive.load():
            variables.replace(place, container, is_checked=True)
            self._persisted.add(place)

    def put(self, place: Place, container: Container) -> None:
        """If this raises, or the server dies in it, the old container stays whole."""
        with contextlib.ExitStack() as stack:
            self._check(place, container)
            if container.is_persisted:
                draft = stack.enter_context(self.archive.draft(place, container))
            with self._lock:
                self._check(place, container)
                if container.is_persisted:
                    self.archive.install(place, draft)
                    self._persisted.add(place)
                else:
                    self.archive.remove(place)
                    self._persisted.discard(place)
                self._variables.replace(place, container, is_checked=True)

    def remove(self, place: Place) -> bool:
        """Says whether there was such a container."""
        with self._lock:
            had_file = self.archive.remove(place)
            self._persisted.discard(place)
            return self._variables.replace(place, None) or had_file

    def _check(self, place: Place, container: Container) -> None:
        self._variables.check_replace(place, container)
        if not container.is_persisted:
            return
        if not self._keeps_state:
            raise FailedPrecondition(
                "an embedded server's state ends with it, so it cannot persist anything; "
                "set OUTBOARD_STATE_DIR, or use `outboard serve`"
            )
        others = sum(each.owner == place.owner for each in self._persisted - {place})
        if others >= MAX_PERSISTED:
            raise ResourceExhausted(f"a token may persist at most {MAX_PERSISTED} containers")
