"""Streams that a gRPC proxy resets over and over, as nginx does under its default limits."""

from __future__ import annotations

import math

from outboard.wire.connection import ConnectionEnded
from outboard_proto import errors

ADVICE = (
    "A proxy seems to have reset the stream. nginx does so at every megabyte unless it has "
    "`client_max_body_size 0`, and after an idle minute unless `grpc_read_timeout` and "
    "`client_body_timeout` are raised"
)

_WARNING_SECONDS = 60
_TRIES = 5
_LARGE_BYTES = 1000 << 10  # with the hello before it, that may pass nginx's limit


def is_reset(ending: ConnectionEnded) -> bool:
    """gRPC reports RST_STREAM as INTERNAL, and a broken connection as UNAVAILABLE."""
    return ending.code == errors.Internal.code and not ending.closes_session


class Resets:
    """Those of one session."""

    def __init__(self) -> None:
        self._warned_at = -math.inf
        self._received = self._tries = 0

    def is_news(self, now: float) -> bool:
        """Whether to warn of this one. A large upload would bring thousands of lines."""
        if is_news := now - self._warned_at >= _WARNING_SECONDS:
            self._warned_at = now
        return is_news

    def is_stuck(self, received: int, next_bytes: int) -> bool:
        """Whether a large message keeps being cut. The server has `received` commands before it."""
        self._tries = self._tries + 1 if received == self._received else 1
        self._received = received
        return next_bytes >= _LARGE_BYTES and self._tries >= _TRIES
