"""Writing a secret so that no other user, and no crash, sees half of it."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path


def write_private(path: Path, text: str) -> None:
    """Replace `path` atomically, with mode 0600."""
    with tempfile.NamedTemporaryFile(
        "w", dir=path.parent, prefix=".outboard-", delete=False
    ) as file:
        try:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
            Path(file.name).replace(path)
        except BaseException:
            Path(file.name).unlink(missing_ok=True)
            raise
