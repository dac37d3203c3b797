"""Loading the operator's FFI handlers. Clients can call them, and cannot add any."""

from __future__ import annotations

import ctypes
import importlib
from pathlib import Path
from typing import Any

import jax
from jaxlib import xla_client

from outboard_proto.errors import InvalidArgument

_XLA_PLATFORMS = {"cuda": "CUDA", "rocm": "ROCM"}

operator_targets: set[str] = set()
"""What `load_handlers` has registered. Like XLA's registry, it belongs to the process."""


def load_handlers(source: str, platform: str) -> None:
    """`source` is TARGET=LIBRARY:SYMBOL, or a Python module that registers targets on import."""
    target, has_target, place = source.strip().partition("=")
    library, _, symbol = place.rpartition(":")
    try:
        if not has_target:
            operator_targets.update(_registered_by(target))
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


def _registered_by(module: str) -> set[str]:
    """jaxlib can list only the CPU's targets, so watch the others being registered."""
    register, names = xla_client.register_custom_call_target, set()
    before = set(xla_client.custom_call_targets("cpu"))

    def record(name: str, *arguments: Any, **keywords: Any) -> None:
        names.add(name)
        register(name, *arguments, **keywords)

    xla_client.register_custom_call_target = record
    try:
        importlib.import_module(module)
    finally:
        xla_client.register_custom_call_target = register
    return names | (set(xla_client.custom_call_targets("cpu")) - before)
