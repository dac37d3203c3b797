"""The buffer protocol and DLPack for JAX's arrays on a server, through a copy on this host.

Whatever the server's platform, other libraries are told that the copy is in host memory.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import jax

from outboard.plugin import _edge, capsules, jax_internals
from outboard.plugin.pointers import NO_POINTERS, aligned_copy

_ARRAY: Any = jax_internals.ArrayImpl.get()
_jax_dlpack, _jax_dlpack_device = _ARRAY.__dlpack__, _ARRAY.__dlpack_device__
_jax_cuda_interface = _ARRAY.__cuda_array_interface__
_HOST = jax_internals.DLPACK_CPU.get()


@functools.cache
def install() -> None:
    _edge.export_buffers(_ARRAY, _host_view)
    _ARRAY.__dlpack__, _ARRAY.__dlpack_device__ = _dlpack, _dlpack_device
    _ARRAY.__cuda_array_interface__ = property(_cuda_interface)
    jax_internals.import_dlpack.wrap(_import)


def _is_remote(device: Any) -> bool:
    return "outboard" in device.client.platform_version


def _is_whole_on_server(array: Any) -> bool:
    """JAX has its own errors for an array that is sharded or deleted."""
    devices = jax_internals.device_assignment(array.sharding)
    return len(devices) == 1 and _is_remote(devices[0]) and not array.is_deleted()


def _host_view(array: Any) -> memoryview | str | None:
    """A view of the one copy that JAX keeps, or the reason why a CPU would give none.

    `np.asarray` comes this way first, so raising the reason here would slow it.
    """
    devices = jax_internals.device_assignment(array.sharding)
    if not _is_remote(devices[0]):
        return None
    if len(devices) > 1:
        return "Python buffer protocol is only defined for buffers with a single shard."
    if reason := _unsupported(array.aval.dtype):
        return reason
    if (value := jax_internals.cached_host_value(array)) is not None and not array.is_deleted():
        return memoryview(value)
    try:
        return memoryview(jax_internals.host_value(array))
    except RuntimeError as error:
        if isinstance(error, jax.errors.JaxRuntimeError) or array.is_deleted():
            return str(error)
        raise


@functools.cache
def _unsupported(dtype: Any) -> str | None:
    if dtype.isbuiltin == 1:
        return None
    name = dtype.name.replace("uint", "u").replace("int", "s").replace("float", "f")
    xla_name = name.replace("_", "").upper()
    return f"Buffers of type {xla_name} are not supported by the Python buffer protocol."


def _is_jax_asking() -> bool:
    """JAX's own `from_dlpack` must find an array on its device, and needs no host copy."""
    return sys._getframe(2).f_globals is jax_internals.from_dlpack.get().__globals__


def _dlpack_device(array: Any) -> Any:
    if _is_whole_on_server(array) and not _is_jax_asking():
        return _HOST, 0
    return _jax_dlpack_device(array)


def _dlpack(array: Any, *, dl_device: Any = None, **options: Any) -> Any:
    if not _is_whole_on_server(array):
        return _jax_dlpack(array, dl_device=dl_device, **options)
    if _is_jax_asking():
        return array
    if dl_device is not None and dl_device[0] != _HOST:
        raise BufferError(
            f"an Outboard array can be exported only to host memory, not to the device {dl_device}"
        )
    # A consumer may write to its tensor, which must not change what JAX takes the array to be.
    return capsules.pack(aligned_copy(jax_internals.host_value(array)))


def _cuda_interface(array: Any) -> Any:
    if _is_whole_on_server(array) and array.platform() == "gpu":
        raise AttributeError(f"__cuda_array_interface__ is not defined: {NO_POINTERS}")
    return _jax_cuda_interface.__get__(array)


def _import(original: Any, source: Any, device: Any, *arguments: Any, **options: Any) -> Any:
    """The last step of JAX's `from_dlpack`. `source` is a capsule, or what `_dlpack` gave JAX."""
    if isinstance(source, _ARRAY):
        place = jax_internals.SingleDeviceSharding(device, memory_kind=source.sharding.memory_kind)
        return jax.device_put(source, place, may_alias=False)
    if not _is_remote(device):
        return original(source, device, *arguments, **options)
    if device.platform != "cpu":
        raise BufferError(
            "this tensor belongs to an accelerator of this machine, and JAX's devices are the "
            "Outboard server's; copy it to the CPU first"
        )
    return jax.device_put(capsules.unpack(source), device)
