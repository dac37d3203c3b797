"""The PJRT plugin. JAX finds this module by its entry point, and calls `initialize`."""

from __future__ import annotations

from outboard.wire.endpoint import configured_address
from outboard_proto import versions


def initialize() -> None:
    """With no OUTBOARD_ADDRESS, leave JAX alone."""
    if (address := configured_address()) is None:
        return
    try:
        check_jaxlib()
        from outboard.plugin import backend

        backend.use_when_jax_starts(address)
    except Exception as error:
        _fail_jax(error)


def check_jaxlib() -> None:
    import jaxlib

    versions.check_jaxlib(jaxlib.__version__)


def _fail_jax(error: Exception) -> None:
    """JAX only logs what `initialize` raises, and would go on with its local devices."""
    import jax.extend.backend

    def fail() -> None:
        raise error

    jax.extend.backend.register_backend_factory("outboard", fail, fail_quietly=False)
    jax.config.update("jax_platforms", "outboard")


def library_path() -> str:
    """The file that exports `GetPjrtApi`, for PJRT hosts other than JAX."""
    from outboard.plugin import _edge

    return _edge.__file__
