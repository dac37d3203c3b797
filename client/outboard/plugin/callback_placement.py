"""Keeps a host callback's arguments in this process when "cpu" names the server.

JAX commits them to the first "cpu" device, which would send them back to the server and make each
read a round trip. Here they go to the client's CPU, uncommitted, so that JAX moves them only if the
callback combines them with an array that is committed to the server.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.backend

from outboard.plugin import jax_internals


@functools.cache
def install(client_cpu: str) -> None:
    """`client_cpu` is the name of this machine's CPU in JAX's table of backends."""
    for name in (
        jax_internals.pure_callback_impl,
        jax_internals.io_callback_impl,
        jax_internals.debug_callback_impl,
    ):
        name.set(functools.partial(_call, client_cpu, name.get()))
    jax_internals.debug_callback_p.get().def_impl(jax_internals.debug_callback_impl.get())


def _call(
    client_cpu: str,
    original: Callable[..., Any],
    *arguments: Any,
    callback: Callable[..., Any],
    **parameters: Any,
) -> Any:
    backends = jax.extend.backend.backends()
    if backends.get(client_cpu) in (None, backends.get("cpu")):
        return original(*arguments, callback=callback, **parameters)

    def on_client(*placed: Any) -> Any:
        with jax.default_device(jax.local_devices(backend=client_cpu)[0]):
            pairs = zip(placed, arguments, strict=True)
            return callback(*jax.device_put([host if x is None else x for x, host in pairs]))

    # Outside jit a callback is handed the program's own arrays, which stay on the server.
    arrays = [x if isinstance(x, jax.Array) else None for x in arguments]
    return original(*arrays, callback=on_client, **parameters)
