"""Makes a server JAX's default backend. All use of JAX's private API is here."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import jax
import jaxlib
from jax._src import dispatch, xla_bridge
from jax.extend.backend import clear_backends
from jaxlib import xla_client

from outboard_proto import errors, versions

if TYPE_CHECKING:
    from outboard.plugin.client import RemoteClient

_NAME = "outboard"


class _Server:
    """The server that JAX is to use."""

    def __init__(self, address: str, stands_for_cpu: bool = False) -> None:
        self.address = address
        self.stands_for_cpu = stands_for_cpu
        self.client: RemoteClient | None = None
        self._backend: Any = None

    def connect(self) -> None:
        if self._backend is not None:
            return
        versions.check_jaxlib(jaxlib.__version__)
        # Imported here, so that a broken install is an error like any other and not a log line.
        from outboard.plugin import calls, table
        from outboard.plugin.client import RemoteClient

        self.client = RemoteClient(self.address, jaxlib.__version__)
        if self.stands_for_cpu and self.client.platform.name != "cpu":
            self.client.stream.close()
            raise errors.FailedPrecondition(
                f"jax_platform_name asks for a CPU, but the server at {self.client.stream.address} "
                f"has {self.client.platform.name}; unset that option, or unset OUTBOARD_ADDRESS"
            )
        if not xla_client.pjrt_plugin_loaded(_NAME):
            xla_client.load_pjrt_plugin_with_c_api(_NAME, table.CAPSULE)
            xla_client.initialize_pjrt_plugin(_NAME)
        self._backend = xla_client.make_c_api_client(_NAME, {"client": calls.adopt(self.client)})

    def is_in_use(self) -> bool:
        is_healthy = self.client is not None and self.client.stream.failure is None
        return is_healthy and xla_bridge._default_backend is self._backend

    def backend(self) -> Any:
        self.connect()
        assert self.client is not None
        # JAX looks a backend up by its platform. "cpu" stays local: host callbacks run on it.
        if self.client.platform.name != "cpu" or self.stands_for_cpu:
            xla_bridge._backends[self.client.platform.name] = self._backend
        return self._backend


_server: _Server | None = None


def use(address: str) -> None:
    global _server
    if _server is not None and _server.address == address and _server.is_in_use():
        return
    server = _Server(address)
    server.connect()  # if this fails, JAX stays as it was
    _server = server
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # the old session may be lost
        jax.effects_barrier()
    dispatch.runtime_tokens.clear()
    clear_backends()
    _register(server)
    jax.config.update("jax_default_device", None)
    jax.devices()


def use_when_jax_starts(address: str) -> None:
    """JAX calls this while it looks for plugins, and would only log what it raised."""
    global _server
    if _server is None:
        # The lookup that led here has read this option already, and will ask for "cpu" by name.
        _server = _Server(address, stands_for_cpu=jax.config.read("jax_platform_name") == "cpu")
        _register(_server)
        from outboard.plugin import table

        xla_bridge._backend_factories[_NAME].c_api = table.CAPSULE
        xla_bridge.register_plugin_callbacks(_connect_early)


def _register(server: _Server) -> None:
    xla_bridge.register_backend_factory(_NAME, server.backend, fail_quietly=False)
    # First in the list: had another backend started before a failure, JAX would go on with it.
    jax.config.update("jax_platforms", _NAME if server.stands_for_cpu else f"{_NAME},cpu")
    jax.config.update("jax_platform_name", "")


def _connect_early(c_api: Any) -> None:
    """An error from the factory would come with advice about JAX_PLATFORMS that cannot help."""
    assert _server is not None
    try:
        _server.connect()
    except errors.Error as error:
        xla_bridge._plugins_registered = True
        raise jax.errors.JaxRuntimeError(f"{errors.code_name(error)}: {error}") from None
