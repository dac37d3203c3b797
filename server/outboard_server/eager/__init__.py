"""The op API's commands."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from outboard_server.host import Host
    from outboard_server.session import Handler, Session


class SharedOps:
    def __init__(self, host: Host, data_dir: Path | None) -> None:
        self.data_dir = data_dir

    def device_bytes(self) -> int:
        return 0


class OpCommands:
    def __init__(self, session: Session) -> None:
        self.handlers: dict[str | None, Handler] = {}

    def release(self, ids: Sequence[int]) -> None:
        pass

    def clear(self) -> None:
        pass
