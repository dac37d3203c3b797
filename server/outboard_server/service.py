"""The gRPC front door: joins streams to sessions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import grpc

from outboard_proto import framing, rpc
from outboard_proto.errors import Error, InvalidArgument
from outboard_proto.v1.outboard_pb2 import Batch
from outboard_server import admin
from outboard_server.authentication import caller
from outboard_server.host import Host

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_MAX_DETAILS = 2000  # they travel as a header, and gRPC limits those


class _GrpcLink:
    transport = "grpc"

    def __init__(self, context: grpc.ServicerContext, send: Callable[[bytes | None], None]) -> None:
        self._context = context
        self._send = send

    def send(self, frame: bytes) -> None:
        self._send(frame)

    def end(self, error: Error | None) -> None:
        if error is not None:
            self._context.set_code(_CODES[error.code])
            self._context.set_details(str(error)[:_MAX_DETAILS])
        self._send(None)


def handlers(host: Host) -> grpc.GenericRpcHandler:
    def session(frames: Iterator[bytes], context: grpc.ServicerContext, send: Any) -> None:
        link = _GrpcLink(context, send)
        try:
            _serve_session(host, frames, context, link)
        except Error as error:
            link.end(error)
        else:
            link.end(None)

    # The handler gets a function to send with, as gRPC's own health service does. A generator
    # would need a second thread, and a hand-over, for every reply.
    session.experimental_non_blocking = True  # type: ignore[attr-defined]

    return grpc.method_handlers_generic_handler(
        rpc.SERVICE,
        {"Session": grpc.stream_stream_rpc_method_handler(session), **admin.methods(host)},
    )


def _serve_session(
    host: Host, frames: Iterator[bytes], context: grpc.ServicerContext, link: _GrpcLink
) -> None:
    first, _ = framing.decode(Batch, next(frames, b""))
    if not first.HasField("hello") or first.commands:
        raise InvalidArgument("a session starts with a batch that holds only `hello`")
    host.backend.isolate_thread()
    token = caller(host.tokens, context.invocation_metadata())
    connection = host.roster.open(first.hello, token, link)
    try:
        context.add_callback(connection.session.interrupt)
        for frame in frames:
            connection.receive(frame)
    except grpc.RpcError:
        pass  # the client has gone
    except Error:
        raise
    except Exception as fault:
        connection.fault(fault)
    finally:
        host.roster.close(connection)
