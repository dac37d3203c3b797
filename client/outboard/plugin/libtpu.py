"""Has JAX write Pallas kernels for the server's libtpu. Off a TPU it assumes the newest of all."""

from __future__ import annotations

import importlib.metadata

from outboard.plugin import jax_internals
from outboard_proto import versions
from outboard_proto.v1.devices_pb2 import Platform

# An older JAX lacks it, and reads libtpu's date from the platform's version, which is the server's.
_original = jax_internals.is_libtpu_at_least.get()


def lower_for(platform: Platform) -> None:
    """For a server that has no TPU, JAX looks at this machine again."""
    if _original is None:
        return
    check = _original
    if platform.name == "tpu":
        version = versions.numbers(platform.libtpu_version or _released_with_jax())

        def check(wanted: str) -> bool:
            return version >= versions.numbers(wanted)

    if check is not jax_internals.is_libtpu_at_least.get():
        jax_internals.is_libtpu_at_least.set_everywhere(check)


def _released_with_jax() -> str:
    """For a server that does not say. Its JAX is at least as new as this one."""
    requirements = importlib.metadata.requires("jax") or []
    return next((each.partition(";")[0] for each in requirements if each.startswith("libtpu")), "")
