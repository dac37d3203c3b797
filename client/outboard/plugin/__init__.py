"""The PJRT plugin. JAX finds this module by its entry point, and calls `initialize`.

JAX only logs a failure of either step, and goes on with its local devices. So this module imports
nothing at the top that could be missing, and `initialize` keeps its errors for later.
"""

from __future__ import annotations

import os

from outboard import _check_system
from outboard.plugin.loading import check_jaxlib, load_failure


def initialize() -> None:
    """With no OUTBOARD_ADDRESS, leave JAX alone."""
    if not os.environ.get("OUTBOARD_ADDRESS", "").strip():
        return
    try:
        _check_system()
        _use_configured_server()
    except BaseException as error:  # JAX would swallow a KeyboardInterrupt too
        _fail_jax(error)


def _use_configured_server() -> None:
    import jax

    from outboard import child_processes, settings

    if not (address := settings.read("OUTBOARD_ADDRESS")):
        return
    if not child_processes.uses_server(address, jax.config.values):
        return
    check_jaxlib()
    from outboard.plugin import backend

    backend.use_when_jax_starts(address)


def _fail_jax(error: BaseException) -> None:
    """Through JAX's public API alone, since the error may be that this JAX is an unknown one."""
    import jax.extend.backend

    def fail() -> None:
        raise load_failure(error) from error

    jax.extend.backend.register_backend_factory("outboard", fail, fail_quietly=False)
    jax.config.update("jax_platforms", "outboard")


def library_path() -> str:
    """The file that exports `GetPjrtApi`, for PJRT hosts other than JAX."""
    from outboard.plugin import _edge

    return _edge.__file__
