"""What the op API keeps for the whole server."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from outboard_server.eager.plans import Plans
from outboard_server.eager.variables import VariableStore

if TYPE_CHECKING:
    from outboard_server.host import Host


class SharedOps:
    def __init__(self, host: Host, data_dir: Path | None) -> None:
        self.data_dir = data_dir
        self.plans = Plans(host.compiler, host.backend)
        self.variables = VariableStore()

    def device_bytes(self) -> int:
        return self.variables.device_bytes
