"""The --address-file, which each device process writes and their supervisor removes."""

from __future__ import annotations

import contextlib
import mmap
import struct
from pathlib import Path

from outboard_server.files import write_private

_IDENTITY = struct.Struct("QQq")


class AddressFile:
    """With no path, it does nothing."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._written = mmap.mmap(-1, _IDENTITY.size)  # shared with forks

    def write(self, address: str) -> None:
        """Raises OSError."""
        if self.path is not None:
            write_private(self.path, address + "\n")
            self._written[:] = _identity(self.path)

    def remove(self) -> None:
        """Unless someone else has written it since, as a successor with the same address may."""
        with contextlib.suppress(OSError):
            if self.path is not None and _identity(self.path) == self._written[:]:
                self.path.unlink()


def _identity(path: Path) -> bytes:
    status = path.lstat()
    return _IDENTITY.pack(status.st_dev, status.st_ino, status.st_mtime_ns)
