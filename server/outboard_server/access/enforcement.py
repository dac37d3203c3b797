"""Applies the token file to the sessions, the ledger and the scheduler."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from outboard_proto.errors import PermissionDenied
from outboard_server.access.rights import Token

if TYPE_CHECKING:
    from outboard_server.host import Host
    from outboard_server.session import Session

_POLL_SECONDS = 0.005


class Enforcer:
    """It acts whenever the file is read, so before a new token's first session opens."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._seconds_offsets: dict[str, float] = {}
        host.tokens.on_read = self._apply

    def catch_up(self, timeout: float = 0) -> None:
        """Read the file, and wait so long for credit that a lowered quota no longer covers."""
        self._host.tokens.entries()
        deadline = time.monotonic() + timeout
        while self._recall_credit() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def seconds_by_token(self) -> dict[str, float]:
        """Device time, without what earlier tokens of the same name used."""
        seconds = self._host.dispatcher.seconds_by_token()
        for name, offset in self._seconds_offsets.copy().items():
            seconds[name] = max(seconds.get(name, 0) + offset, 0)
        return seconds

    def _apply(self, tokens: list[Token]) -> None:
        host, live = self._host, {token.id: token for token in tokens}
        staying: list[tuple[Session, Token]] = []
        for session in host.registry.sessions():
            if (old := session.token).is_owner or session.closed:
                continue
            new = live.get(old.id)
            if new is not None and (new.name, new.digest) == (old.name, old.digest):
                staying.append((session, new))
            else:
                host.evictor.end([session], _reason(old, new))
        for old_name, new_name in host.ops.shelf.follow(tokens):
            self._move_seconds(old_name, new_name)
        with host.pools.lock:
            for session, token in staying:
                session.token = token
                session.launcher.party.weight = token.weight
                host.pools.ledger.tenant(token.name).quota = token.memory

    def _move_seconds(self, old: str, new: str) -> None:
        seconds, offsets = self.seconds_by_token().get(old, 0), self._seconds_offsets
        offsets[old] = offsets.get(old, 0) - seconds
        offsets[new] = offsets.get(new, 0) + seconds

    def _recall_credit(self) -> bool:
        """Says whether any was out. It is asked for, since a client may have donated against it."""
        pools = self._host.pools
        with pools.lock:
            spaces = [
                space
                for account, space in pools.spaces.items()
                if (account.credit or account.granted)
                and account.tenant.quota is not None
                and pools.ledger.headroom(account) < account.credit
            ]
        for space in spaces:
            space.give_up_slack()
            if space.account.credit:
                space.recall.ask()
        return bool(spaces)


def _reason(old: Token, new: Token | None) -> PermissionDenied:
    if new is None:
        return PermissionDenied(f"the server's owner revoked the token {old.name!r}")
    if new.digest != old.digest:
        return PermissionDenied(
            f"the server's owner rotated the token {old.name!r}; ask for its new address"
        )
    return PermissionDenied(f"the server's owner renamed the token {old.name!r}; connect again")
