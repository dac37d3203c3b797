"""Whether the plugin can be loaded. Like the package, it imports nothing that could be missing."""

from __future__ import annotations


def check_jaxlib() -> None:
    import jaxlib

    from outboard_proto import versions

    versions.check_jaxlib(jaxlib.__version__)


def load_failure(error: BaseException) -> RuntimeError:
    return RuntimeError(
        f"Outboard's plugin cannot be loaded: {type(error).__name__}: {error}. "
        "Run `outboard doctor`, or unset OUTBOARD_ADDRESS to use this machine's devices"
    )
