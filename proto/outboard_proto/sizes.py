"""Sizes: what an array costs beyond its data, and how people read them."""

from __future__ import annotations

from rich.filesize import pick_unit_and_suffix

MAX_PROGRAM_BYTES = (1 << 31) - 1
"""XLA keeps programs as protobuf messages."""
ARRAY_OVERHEAD = 2048
"""The server's host memory for one buffer, which quotas count beside its data."""


def format_size(size: int) -> str:
    unit, suffix = pick_unit_and_suffix(size, ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"], 1024)
    return f"{size} B" if unit == 1 else f"{size / unit:.1f} {suffix}"
