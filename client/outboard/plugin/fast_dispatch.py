"""Keeps jit's C++ dispatch from calls that move an array off a server.

An uncommitted argument moves to the device of the computation. Between two backends the C++ path
waits for that copy while it holds the GIL, which the thread that receives the bytes needs. JAX's
Python path lets go of it, and is taken again whenever a call leaves no data for the other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from outboard.plugin import jax_internals


@functools.cache
def install() -> None:
    jax_internals.get_fastpath_data.wrap(_for_jit)
    jax_internals.make_jitted_function.wrap(_for_compiled)


def _for_jit(get: Any, executable: Any, tree: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
    return _if_safe(get(executable, tree, inputs, *rest, **options), inputs)


def _for_compiled(
    make: Any, name: str, function: Any, miss: Any, *rest: Any, **options: Any
) -> Any:
    if function is None:  # as for the result of `lower().compile()`
        miss = functools.partial(_call_compiled, miss)
    return make(name, function, miss, *rest, **options)


def _call_compiled(on_miss: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    outputs, data, *rest = on_miss(*arguments, **options)
    return outputs, _if_safe(data, jax.tree.leaves((arguments, options))), *rest


def _if_safe(data: Any, arguments: list[Any]) -> Any:
    if data is None:
        return None
    shardings: set[Any] = {x.sharding for x in arguments if isinstance(x, jax.Array)}
    sources = {device.client for sharding in shardings for device in sharding.device_set}
    others = sources - {jax_internals.fastpath_executable(data).client}
    return None if any("outboard" in client.platform_version for client in others) else data
