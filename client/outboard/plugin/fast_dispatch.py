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
from jax._src import pjit
from jaxlib import _jax


@functools.cache
def install() -> None:
    get_data, make_function = pjit._get_fastpath_data, _jax.pjit

    def for_jit(executable: Any, out_tree: Any, arguments: Any, *rest: Any, **options: Any) -> Any:
        return _if_safe(get_data(executable, out_tree, arguments, *rest, **options), arguments)

    def for_compiled(name: str, function: Any, on_miss: Any, *rest: Any, **options: Any) -> Any:
        if function is None:  # as for the result of `lower().compile()`
            on_miss = functools.partial(_call_compiled, on_miss)
        return make_function(name, function, on_miss, *rest, **options)

    pjit._get_fastpath_data, _jax.pjit = for_jit, for_compiled  # type: ignore[assignment]


def _call_compiled(on_miss: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    outputs, data, *rest = on_miss(*arguments, **options)
    return outputs, _if_safe(data, jax.tree.leaves((arguments, options))), *rest


def _if_safe(data: Any, arguments: list[Any]) -> Any:
    if data is None:
        return None
    shardings: set[Any] = {x.sharding for x in arguments if isinstance(x, jax.Array)}
    sources = {device.client for sharding in shardings for device in sharding.device_set}
    others = sources - {data.xla_executable.client}
    return None if any("outboard" in client.platform_version for client in others) else data
