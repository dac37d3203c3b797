"""Says once which of the program's settings have no effect on its server, and what to do."""

from __future__ import annotations

import functools
import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import jax

from outboard import runtime_settings
from outboard.child_processes import hides_every_gpu
from outboard.runtime_settings import RuntimeSettings

if TYPE_CHECKING:
    from outboard.plugin.client import RemoteClient

_log = logging.getLogger("outboard")

_FLAG = re.compile(r"(?:^|\s)--(\w+)")
# No server takes these from a client: they name files, dump or log.
_NEVER_SENT = re.compile(r"dump|_dir(ectory)?($|_)|_file|_path|_from$|_to$|profile|hlo_graph")
# With their defaults. JAX passes them to a backend as it makes one, which the server has done.
_BACKEND_OPTIONS = {
    "jax_cuda_visible_devices": "all",
    "jax_rocm_visible_devices": "all",
    "jax_pjrt_client_create_options": None,
    "jax_mock_gpu_topology": "",
    "mock_num_gpu_processes": 0,
}


def report(client: RemoteClient, server_settings: RuntimeSettings | None) -> None:
    """`server_settings` are known only for the server of `outboard run`."""
    for message in _messages(client, server_settings):
        _warn_once(message)


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning("outboard: %s", message)


def _messages(client: RemoteClient, server_settings: RuntimeSettings | None) -> Iterator[str]:
    options, platform = jax.config.values, client.platform.name
    wanted = runtime_settings.read(os.environ, options)
    command = "`outboard serve`" if server_settings is None else "`outboard run`"

    count = len(client.devices.visible)
    if platform == "cpu" and wanted.cpu_devices not in (None, count):
        yield (
            f"the program asks for {wanted.cpu_devices} CPU devices (jax_num_cpu_devices or "
            f"--xla_force_host_platform_device_count), but has the server's {count}; start "
            f"{command} with --cpu-devices {wanted.cpu_devices}"
        )

    variables = dict(wanted.variables)
    if platform != "tpu" and variables.pop("LIBTPU_INIT_ARGS", ""):
        yield f"LIBTPU_INIT_ARGS has no effect, since the server has {platform} devices and no TPU"
    applied = server_settings.variables if server_settings else {}
    names = [
        name
        for variable, text in sorted(variables.items())
        if applied.get(variable) != text
        for name in _ignored(variable, text, applied, client)
    ]
    if names:
        yield (
            f"no effect on a server that is already running: {', '.join(names)}; set "
            f"{'it' if len(names) == 1 else 'them'} in the environment of {command}"
        )

    if others := sorted(applied.keys() - wanted.variables.keys()):
        yield f"the server runs with the {', '.join(others)} of another of the program's processes"

    for name, default in _BACKEND_OPTIONS.items():
        if (options.get(name) or default) != default:
            yield (
                f"{name} has no effect, since the server has opened its devices; choose among "
                f"jax.devices(), or set XLA's variables in the environment of {command}"
            )

    asked = (options.get("jax_platforms") or platform).partition(",")[0]
    if asked not in (platform, "outboard") and not (
        asked == "gpu" and platform in ("cuda", "rocm")
    ):
        yield (
            f"JAX_PLATFORMS asks for {asked!r}, but the program runs on the server's {platform} "
            "devices; unset OUTBOARD_ADDRESS to use this machine's"
        )


def _ignored(
    variable: str, text: str, applied: Mapping[str, str], client: RemoteClient
) -> list[str]:
    """The variable's name, or those of its flags, unless the program gets what it asks for."""
    if variable == "XLA_FLAGS":
        on_server = applied.get(variable, "").split()
        flags = _FLAG.findall(" ".join(word for word in text.split() if word not in on_server))
        return [
            f"--{flag} in XLA_FLAGS" for flag in dict.fromkeys(flags) if not _is_sent(flag, client)
        ]
    if variable == "XLA_PYTHON_CLIENT_PREALLOCATE" and text.lower() in ("false", "0"):
        return []  # a session holds only what it uses
    if "_VISIBLE_" in variable and hides_every_gpu(text) and client.platform.name == "cpu":
        return []
    return [variable]


def _is_sent(flag: str, client: RemoteClient) -> bool:
    """Whether the server takes this flag from a client's compile options."""
    if listed := client.platform.client_flags:
        return flag in listed
    return not _NEVER_SENT.search(flag)  # a 0.1.0 server gives no list
