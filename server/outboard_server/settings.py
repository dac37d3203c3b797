"""What an operator can choose about a server."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from outboard_proto.addresses import Address


@dataclasses.dataclass(frozen=True)
class Settings:
    """Sizes are in bytes and times in seconds. None leaves a choice to the server."""

    listen: Address
    state_dir: Path
    address_file: Path | None = None
    data_dir: Path | None = None
    platform: str | None = None
    cpu_devices: int | None = None
    ffi: Sequence[str] = ()
    device_memory: int | None = None
    session_memory: int | None = None
    swap_memory: int | None = None
    swap_dir: Path | None = None
    compile_cache: int = 4 << 30
    compile_memory: int | None = None
    compile_timeout: float = 1800
    resume_grace: float = 300
    drain: float = 25
