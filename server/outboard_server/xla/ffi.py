"""Loading the operator's FFI handlers. Clients can call them, and cannot add any."""

from __future__ import annotations

import ctypes
import importlib
from pathlib import Path

import jax

from outboard_proto.errors import InvalidArgument
from outboard_server.xla import private

_XLA_PLATFORMS = {"cuda": "CUDA", "rocm": "ROCM"}

operator_targets: set[str] = set()
"""What `load_handlers` has registered. Like XLA's registry, it belongs to the process."""


def load_handlers(source: str, platform: str) -> None:
    """`source` is TARGET=LIBRARY:SYMBOL, or a Python module that registers targets on import."""
    target, has_target, place = source.strip().partition("=")
    library, _, symbol = place.rpartition(":")
    try:
        if not has_target:
            with private.recording_targets(operator_targets):
                importlib.import_module(target)
            return
        if not (target and library and symbol):
            raise ValueError("write TARGET=LIBRARY:SYMBOL, or the name of a Python module")
        handler = getattr(ctypes.CDLL(str(Path(library).expanduser().absolute())), symbol)
        jax.ffi.register_ffi_target(
            target, jax.ffi.pycapsule(handler), platform=_XLA_PLATFORMS.get(platform, platform)
        )
        operator_targets.add(target)
    except Exception as error:
        raise InvalidArgument(f"cannot load --ffi {source}: {error}") from None
