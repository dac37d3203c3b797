"""Finds the token of each gRPC call, and refuses a call that has none."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any

import grpc

from outboard_proto import rpc
from outboard_proto.errors import Unauthenticated
from outboard_server.rights import Token
from outboard_server.tokens import TokenBook

_log = logging.getLogger(__name__)


def caller(tokens: TokenBook, metadata: Iterable[Any]) -> Token:
    offered = dict(metadata).get(rpc.TOKEN_KEY, "")
    if (token := tokens.find(offered.removeprefix(rpc.TOKEN_PREFIX))) is None:
        raise Unauthenticated("the token is wrong" if offered else "a token is required")
    return token


class TokenCheck(grpc.ServerInterceptor):
    """Refuses a call to any service before its handler, or any of its messages, is touched."""

    def __init__(self, tokens: TokenBook) -> None:
        self._tokens = tokens

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        try:
            caller(self._tokens, handler_call_details.invocation_metadata)
        except Unauthenticated as error:
            reason = str(error)
        else:
            return continuation(handler_call_details)

        def refuse(_: Any, context: grpc.ServicerContext) -> None:
            _log.warning("refused %s: %s", context.peer(), reason)
            context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)

        return grpc.stream_stream_rpc_method_handler(refuse)
