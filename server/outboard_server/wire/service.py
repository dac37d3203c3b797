"""The gRPC front door: joins streams to sessions."""

from __future__ import annotations

import functools
from typing import Any

import grpc

from outboard_proto import rpc
from outboard_server.access import admin
from outboard_server.access.authentication import caller, is_goodbye, peer_of
from outboard_server.host import Host
from outboard_server.wire.grpc_link import GrpcLink
from outboard_server.wire.handshake import Handshakes
from outboard_server.wire.lane_doors import LaneDoors
from outboard_server.wire.lane_link import LaneLink
from outboard_server.wire.link import Link


def handlers(host: Host, doors: LaneDoors | None) -> grpc.GenericRpcHandler:
    handshakes = Handshakes(host.roster)

    def session(_: object, context: grpc.ServicerContext, respond: Any) -> None:
        metadata: Any = context.invocation_metadata()
        link: Link = GrpcLink(context, respond)
        if doors and (wanted := dict(metadata).get(rpc.LANES_KEY)):
            link = LaneLink(link, doors, str(wanted).split(","), context.peer())
        peer, authenticate = peer_of(context), functools.partial(caller, host.tokens, metadata)
        if refusal := handshakes.answer(link, authenticate, peer, is_goodbye(metadata)):
            host.refusals.add(peer, refusal)
        else:
            host.evictor.watch_tokens()

    # The call then stays open after its handler has returned, as in gRPC's own health service.
    session.experimental_non_blocking = True  # type: ignore[attr-defined]

    return grpc.method_handlers_generic_handler(
        rpc.SERVICE,
        {"Session": grpc.stream_stream_rpc_method_handler(session), **admin.methods(host)},
    )
