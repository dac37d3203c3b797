"""The gRPC front door: checks tokens and joins streams to sessions."""

from __future__ import annotations

import hmac
import logging
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from outboard_proto import framing, rpc
from outboard_proto.errors import Error, InvalidArgument, Unauthenticated
from outboard_proto.v1.outboard_pb2 import Batch
from outboard_server.host import Host

_log = logging.getLogger(__name__)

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


class TokenCheck(grpc.ServerInterceptor):
    """Refuses a call to any service before its handler, or any of its messages, is touched."""

    def __init__(self, token: str) -> None:
        self._expected = (rpc.TOKEN_PREFIX + token).encode()

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        offered = dict(handler_call_details.invocation_metadata).get(rpc.TOKEN_KEY, "")
        if hmac.compare_digest(offered.encode(), self._expected):
            return continuation(handler_call_details)

        def refuse(_: Any, context: grpc.ServicerContext) -> None:
            reason = "the token is wrong" if offered else "a token is required"
            _log.warning("refused %s: %s", context.peer(), reason)
            context.abort(_CODES[Unauthenticated.code], reason)

        return grpc.stream_stream_rpc_method_handler(refuse)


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
        {
            "Session": grpc.stream_stream_rpc_method_handler(session),
            "Status": grpc.unary_unary_rpc_method_handler(
                lambda request, context: host.status().SerializeToString()
            ),
        },
    )


def _serve_session(
    host: Host, frames: Iterator[bytes], context: grpc.ServicerContext, link: _GrpcLink
) -> None:
    first, _ = framing.decode(Batch, next(frames, b""))
    if not first.HasField("hello") or first.commands:
        raise InvalidArgument("a session starts with a batch that holds only `hello`")
    host.backend.isolate_thread()
    session = host.open_session(first.hello, link)
    try:
        context.add_callback(session.interrupt)
        for frame in frames:
            session.receive(frame)
    except grpc.RpcError:
        pass  # the client has gone
    except Error:
        raise
    except Exception as fault:
        session.fault(fault)
    finally:
        host.close_session(session)
