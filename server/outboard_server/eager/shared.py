"""What the op API keeps for the whole server."""

from __future__ import annotations

from typing import TYPE_CHECKING

from outboard_server.eager.plans import Plans
from outboard_server.eager.variables import VariableStore
from outboard_server.publications.shelf import Shelf

if TYPE_CHECKING:
    from outboard_server.host import Host


class SharedOps:
    def __init__(self, host: Host) -> None:
        self.plans = Plans(host.compiler, host.backend)
        self.variables = VariableStore(host.pools.hold, host.pools.drop)
        tokens = [entry.token for entry in host.tokens.entries()]
        self.shelf = Shelf(self.variables, host.backend, host.pools, host.settings, tokens)
