"""What a session needs of a connection to its server, whatever carries it."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from typing import Protocol

from outboard_proto.errors import Error
from outboard_proto.framing import Placer, RawFrame
from outboard_proto.replay import CLOSE_REASON_KEY

CONNECT_SECONDS = 8


class ConnectionEnded(Exception):
    """With a gRPC status code. If it `closes_session`, the server has no such session now."""

    def __init__(self, code: int, details: str, trailers: Mapping[str, str] | None = None) -> None:
        super().__init__(code, details)
        self.code, self.details, self.trailers = code, details, trailers or {}
        self.closes_session = CLOSE_REASON_KEY in self.trailers

    @property
    def cause(self) -> str:
        """The details, less gRPC's preamble to a failure to connect."""
        return self.details.removeprefix("failed to connect to all addresses; last error: ")


class Unproven(ConnectionEnded):
    """What answers has not shown that it is the token's server."""


class Connection(Protocol):
    """Frames arrive whole and in order until it ends. One thread writes, and another reads.

    It must end by itself when the server has gone silent.
    """

    def confirm(self) -> None:
        """After the first welcome: wait for the transport that the user asked for, or raise."""

    def write(self, frame: RawFrame) -> None:
        """May block, though not for the first frame. After the end, drop the frame."""

    def read(self, place: Placer | None = None) -> Generator[RawFrame]:
        """Yield frames, then raise ConnectionEnded. It may put their data where `place` says."""

    def overtake(self, frame: bytes) -> None:
        """From any thread, without blocking: send this goodbye on a stream of its own."""

    def cancel(self) -> None:
        """From any thread: end the connection."""

    def close(self) -> None:
        """For the writing thread, once `read` has ended."""

    def disown(self) -> None:
        """In a forked child: let go of it without touching it."""

    def explain(self, ending: ConnectionEnded) -> Error:
        """Why no session could be opened or resumed. It may probe the server."""
