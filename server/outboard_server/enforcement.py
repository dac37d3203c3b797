"""Applies the token file to the sessions, the ledger and the scheduler."""

from __future__ import annotations

import logging
import threading
import time

from outboard_proto.errors import FailedPrecondition, PermissionDenied
from outboard_server.access.rights import Permission, Token
from outboard_server.access.tokens import TokenBook
from outboard_server.policy import quotas
from outboard_server.policy.ledger import Account
from outboard_server.session.events import Recall
from outboard_server.session.runtime import Runtime
from outboard_server.transport.registry import SessionRegistry
from outboard_server.variables.persistence import PublicationStore

_log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.5


class Enforcer:
    """It acts whenever the file is read, so before a new token's first session opens."""

    def __init__(
        self,
        tokens: TokenBook,
        registry: SessionRegistry,
        runtime: Runtime,
        publications: PublicationStore,
    ) -> None:
        self._tokens, self._registry = tokens, registry
        self._runtime, self._publications = runtime, publications
        self._has_guests = threading.Event()
        tokens.on_read = self._apply
        threading.Thread(None, self._watch, "outboard-tokens", daemon=True).start()

    def catch_up(self, timeout: float = 0) -> None:
        """Read the file, and wait so long for leases that a lowered quota no longer covers.

        They are asked for, since a client may have donated an array against its lease.
        """
        self._tokens.entries()
        runtime = self._runtime

        def uncovered() -> list[Account]:
            limited = [each for each in runtime.recipients if each.lease and each.tenant.quota]
            return [each for each in limited if quotas.headroom(each) < each.lease]

        with runtime.lock:
            runtime.admission.outbox += [(account, Recall()) for account in uncovered()]
            runtime.reconsider()
            runtime.wait_for(lambda: not uncovered(), timeout)

    def watch_tokens(self) -> None:
        """Read the file again and again, until only the owner's sessions are left.

        Another server or an editor may change it, on a file system that tells of no changes.
        """
        self._has_guests.set()

    def _watch(self) -> None:
        reported = ""
        while self._has_guests.wait():
            time.sleep(_WATCH_SECONDS)
            self._has_guests.clear()  # first, since a session may open at any moment
            if any(not each.token.is_owner for each in self._registry.sessions()):
                self._has_guests.set()
            try:
                self.catch_up()
                reported = ""
            except FailedPrecondition as damage:  # no reason to destroy work that is under way
                if reported != (reported := str(damage)):
                    _log.error("only the owner can connect: %s", damage)

    def _apply(self, tokens: list[Token]) -> None:
        live, staying = {token.id: token for token in tokens}, []
        for session in self._registry.sessions():
            if not (old := session.token).is_owner:
                new = live.get(old.id)
                if (reason := _reason_to_end(old, new)) is not None:
                    self._registry.evict([session], reason)
                elif new is not None:
                    staying.append((session.runner.state.graph, new))
        self._publications.follow(tokens)
        with self._runtime.lock:
            for graph, token in staying:
                graph.caller.token, graph.resident.flow.weight = token, token.weight
                graph.account.tenant.quota = token.memory


def _reason_to_end(old: Token, new: Token | None) -> PermissionDenied | None:
    if new is None:
        return PermissionDenied(f"the server's owner revoked the token {old.name!r}")
    if new.digest != old.digest:
        return PermissionDenied(
            f"the server's owner rotated the token {old.name!r}; ask for its new address"
        )
    if new.name != old.name:
        return PermissionDenied(f"the server's owner renamed the token {old.name!r}; connect again")
    if Permission.KERNELS in old.permissions - new.permissions:  # its programs can read any memory
        return PermissionDenied(
            f"the server's owner took `kernels` from the token {old.name!r}; connect again"
        )
    return None
