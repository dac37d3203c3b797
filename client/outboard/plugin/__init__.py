"""The PJRT plugin. JAX finds this module by its entry point, and calls `initialize`."""

from __future__ import annotations

from outboard.wire.endpoint import configured_address


def initialize() -> None:
    """With no OUTBOARD_ADDRESS, leave JAX alone."""
    if address := configured_address():
        from outboard.plugin import backend

        backend.use_when_jax_starts(address)


def library_path() -> str:
    """The file that exports `GetPjrtApi`, for PJRT hosts other than JAX."""
    from outboard.plugin import _edge

    return _edge.__file__
