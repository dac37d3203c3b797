"""Tells the server which flags XLA_FLAGS names, since jaxlib sends them mixed with its defaults."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from pathlib import Path

from outboard_proto.formats import xla_pb2


def with_names(options: bytes) -> bytes:
    """`options` is an xla.CompileOptionsProto. Protobuf merges messages that are joined."""
    names = _names()
    return options if not options or options.endswith(names) else options + names


@functools.cache  # XLA too reads them once
def _names() -> bytes:
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if flags and not flags.startswith("-"):  # XLA takes it for a file of flags
        with contextlib.suppress(OSError):
            flags = Path(flags).read_text(errors="replace")
    names = sorted(set(re.findall(r"(?<!\S)--(xla_\w+)", flags)))
    return xla_pb2.CompileOptions(named_flags=names).SerializeToString()
