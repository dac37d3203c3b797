"""The name under which each token's variables and memory are kept. No I/O and no locks.

A live token has its own name. A revoked one keeps it until another token needs it, and is then
NAME/ID, which no token can be called.
"""

from __future__ import annotations

from collections.abc import Iterable

from outboard_server.access.rights import OWNER, Token


class Owners:
    def __init__(self) -> None:
        self.names = {OWNER.id: OWNER.name}
        self.ids = {OWNER.name: OWNER.id}
        self._live = {OWNER.id}

    def follow(self, tokens: Iterable[Token]) -> list[tuple[str, str]]:
        """Give the live tokens their names. Returns the renamings, each to an unused name."""
        wanted = {token.id: token.name for token in tokens}
        self._live = {OWNER.id, *wanted}
        taken, steps = set(wanted.values()), []
        for id, name in list(self.names.items()):
            if "/" not in name and name != wanted.get(id) and (id in wanted or name in taken):
                steps.append((id, f"{name}/{id}"))
        renamings = []
        for id, name in (*steps, *wanted.items()):
            if (old := self.names.get(id, name)) != name:
                renamings.append((old, name))
                del self.ids[old]
            self.names[id], self.ids[name] = name, id
        return renamings

    def add(self, id: str, name: str) -> str:
        """The name of the token that owns a file, which it wrote as `name`."""
        if id not in self.names:
            name = f"{name}/{id}" if name in self.ids else name
            self.names[id], self.ids[name] = name, id
        return self.names[id]

    def is_revoked(self, name: str) -> bool:
        return self.ids.get(name) not in self._live
