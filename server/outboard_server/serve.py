"""Starting and stopping a server."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import logging
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_reflection.v1alpha import reflection

from outboard_proto import discovery, rpc
from outboard_proto.addresses import Address
from outboard_proto.errors import FailedPrecondition, InvalidArgument
from outboard_server import service
from outboard_server.authentication import TokenCheck
from outboard_server.files import write_private
from outboard_server.host import Host
from outboard_server.roster import MAX_SESSIONS
from outboard_server.settings import Settings
from outboard_server.tokens import TokenBook
from outboard_server.xla.backend import open_backend
from outboard_server.xla.ffi import load_handlers

_log = logging.getLogger(__name__)

# Each open stream holds a worker. The spare ones answer `status`, and refuse further sessions.
_WORKERS = MAX_SESSIONS + 64
_FLUSH_SECONDS = 0.5  # for the sessions' last words to leave
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or two servers would share a port in silence
    ("grpc.http2.min_ping_interval_without_data_ms", rpc.CLIENT_PING_MS // 2),
    ("grpc.http2.max_ping_strikes", 0),
    # A client in a debugger or under Ctrl-Z answers no pings either, so be patient.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 240_000),
    ("grpc.http2.ping_timeout_ms", 240_000),
]


@contextlib.contextmanager
def running(settings: Settings) -> Iterator[tuple[Host, Address]]:
    """Serve for the length of the block. Yields the owner's address too."""
    if not settings.listen.is_local:
        raise InvalidArgument(
            f"cannot listen on {settings.listen}: the connection is not encrypted, so only "
            "loopback and Unix sockets are allowed. Reach the server through `ssh -L`."
        )
    with _explaining(f"use the state folder {settings.state_dir}"):
        tokens = TokenBook(settings.state_dir)
    rpc.keep_freed_chunks()
    server = grpc.server(
        ThreadPoolExecutor(_WORKERS, "outboard-session"),
        interceptors=[TokenCheck(tokens)],
        options=rpc.options(settings.listen) + _OPTIONS,
        maximum_concurrent_rpcs=_WORKERS,
    )
    address = dataclasses.replace(_bind(server, settings.listen), token=tokens.owner_secret)
    host = Host(open_backend(settings.platform, settings.cpu_devices), settings, tokens)
    for source in settings.ffi:
        load_handlers(source, host.backend.platform)
    server.add_generic_rpc_handlers([service.handlers(host)])
    reflection.enable_server_reflection([rpc.SERVICE, reflection.SERVICE_NAME], server)
    devices = host.backend.description.devices
    # What the imports made is never garbage, and looking through it pauses every session.
    gc.freeze()
    server.start()
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: server.stop(_FLUSH_SECONDS).wait(timeout=1))
        try:
            stack.enter_context(discovery.announce(address))
        except OSError as error:
            _log.warning("local clients will need the address file: %s", error)
        if settings.address_file is not None:
            with _explaining(f"write the address file {settings.address_file}"):
                write_private(settings.address_file, address.with_secret() + "\n")
        _log.info("serving %d x %s on %s", len(devices), devices[0].kind, address)
        yield host, address


def _bind(server: grpc.Server, listen: Address) -> Address:
    if listen.host == "localhost":
        listen = dataclasses.replace(listen, host="127.0.0.1")
    with _explaining(f"listen on {listen}"):
        # gRPC does not say why a bind fails, and takes over a Unix socket that is in use.
        if listen.path:
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(listen.path) == 0:
                    raise OSError("another server is listening there")
        elif listen.port:
            family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
            socket.create_server((listen.host, listen.port), family=family).close()
        try:
            port = server.add_insecure_port(rpc.target(listen))
        except RuntimeError:
            raise OSError("gRPC cannot bind it") from None
    return listen if listen.path else dataclasses.replace(listen, port=port)


@contextlib.contextmanager
def _explaining(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FailedPrecondition(f"cannot {action}: {error.strerror or error}") from None
