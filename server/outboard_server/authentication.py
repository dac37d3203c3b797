"""Finds the token of each gRPC call, and refuses a call that has none."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import grpc

from outboard_proto import errors, rpc
from outboard_proto.errors import Error, FailedPrecondition, Unauthenticated
from outboard_server.rights import Token
from outboard_server.tokens import TokenBook

_log = logging.getLogger(__name__)

_HEALTH_SERVICE = "/grpc.health.v1.Health"
LOGGED_REFUSALS = 10
"""In each minute."""


def caller(tokens: TokenBook, metadata: Iterable[Any]) -> Token:
    if not (offered := dict(metadata).get(rpc.TOKEN_KEY, "")):
        raise Unauthenticated("a token is required")
    try:
        token = tokens.find(offered.removeprefix(rpc.TOKEN_PREFIX))
    except FailedPrecondition:  # its text is not for strangers
        raise FailedPrecondition(
            "the server cannot read its token file; its owner can see why with "
            "`outboard token list`"
        ) from None
    if token is None:
        raise Unauthenticated("the token is wrong, or has been revoked")
    return token


def abort(context: grpc.ServicerContext, error: Error) -> NoReturn:
    context.abort(grpc.StatusCode[errors.code_name(error)], errors.to_wire(error).message)


class RefusalLog:
    """Logs the first refusals of each minute, and only counts the rest."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._minute_ends = clock()
        self._count = 0

    def add(self, peer: str, reason: Error) -> None:
        unlogged = 0
        with self._lock:
            if (now := self._clock()) >= self._minute_ends:
                unlogged = self._count - LOGGED_REFUSALS
                self._minute_ends, self._count = now + 60, 0
            count = self._count = self._count + 1
        if unlogged > 0:
            _log.warning("%d earlier refusals were not logged", unlogged)
        if count <= LOGGED_REFUSALS:
            _log.warning("refused %s: %s", peer, reason)
        elif count == LOGGED_REFUSALS + 1:
            _log.warning("further refusals in this minute are only counted")


class TokenCheck(grpc.ServerInterceptor):
    """Refuses a call before its handler, or any of its messages, is touched.

    Health checks alone need no token, since a container's probes have none.
    """

    def __init__(self, tokens: TokenBook) -> None:
        self._tokens = tokens
        self._refusals = RefusalLog()

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        try:
            if handler_call_details.method.rpartition("/")[0] != _HEALTH_SERVICE:
                caller(self._tokens, handler_call_details.invocation_metadata)
        except Error as error:
            reason = error.with_traceback(None)
        else:
            return continuation(handler_call_details)

        def refuse(_: Any, context: grpc.ServicerContext) -> None:
            self._refusals.add(context.peer(), reason)
            abort(context, reason)

        return grpc.stream_stream_rpc_method_handler(refuse)
