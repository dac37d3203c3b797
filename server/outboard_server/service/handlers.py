"""The gRPC service: joins streams to sessions."""

from __future__ import annotations

import functools
from typing import Any

import grpc

from outboard_proto import rpc
from outboard_server.access.authentication import caller, is_goodbye, peer_of
from outboard_server.host import Host
from outboard_server.service import admin
from outboard_server.transport.connection import Connection
from outboard_server.transport.grpc_connection import GrpcConnection
from outboard_server.transport.handshake import Handshakes
from outboard_server.transport.socket_listeners import SocketListeners
from outboard_server.transport.upgrading_connection import UpgradingConnection


def handlers(host: Host, listeners: SocketListeners | None) -> grpc.GenericRpcHandler:
    handshakes = Handshakes(host.registry)

    def session(_: object, context: grpc.ServicerContext, respond: Any) -> None:
        metadata: Any = context.invocation_metadata()
        connection: Connection = GrpcConnection(context, respond)
        if listeners and (wanted := dict(metadata).get(rpc.LANES_KEY)):
            connection = UpgradingConnection(
                connection, listeners, str(wanted).split(","), context.peer()
            )
        peer, authenticate = peer_of(context), functools.partial(caller, host.tokens, metadata)
        if refusal := handshakes.answer(connection, authenticate, peer, is_goodbye(metadata)):
            host.refusals.add(peer, refusal)
        else:
            host.enforcer.watch_tokens()

    # The call then stays open after its handler has returned, as in gRPC's own health service.
    session.experimental_non_blocking = True  # type: ignore[attr-defined]

    return grpc.method_handlers_generic_handler(
        rpc.SERVICE,
        {"Session": grpc.stream_stream_rpc_method_handler(session), **admin.methods(host)},
    )
