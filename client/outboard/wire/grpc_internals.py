"""All that the client uses of grpcio beyond its public API, which a new release may move.

`Duplex` makes the same calls to grpcio's Cython layer as its public streams do. Those pass each
frame through a third thread, and do not let the reader poll the socket itself.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from queue import SimpleQueue
from typing import Any

from outboard.wire.connection import ConnectionEnded
from outboard_proto import rpc, versions

with rpc.starting_grpc():
    import grpc as grpc
    from grpc._cython import cygrpc  # type: ignore[attr-defined]

# Channel arguments that gRPC does not document. It ignores one that it does not know.
PING_TIMEOUT_MS = "grpc.http2.ping_timeout_ms"
PROXY_TARGET = "grpc.http_connect_server"
PROXY_HEADERS = "grpc.http_connect_headers"

# With this, the reading thread polls the socket itself, which takes a sixth off a round trip on
# loopback. gRPC complains of a switch that it has dropped, so newer versions go without.
_HAS_OWN_POLLING = versions.numbers(grpc.__version__) < (1, 87)
ENVIRONMENT = {"GRPC_EXPERIMENTS": "-event_engine_client"} if _HAS_OWN_POLLING else {}

_NO_FLAGS = 0
_OPENED, _ANSWERED, _WRITTEN, _READ, _ENDED = "opened", "answered", "written", "read", "ended"


class Duplex:
    """A stream of raw frames, with one thread to write and one to read."""

    def __init__(
        self, channel: grpc.Channel, method: str, metadata: Sequence[tuple[str, str]]
    ) -> None:
        opening = (
            ((cygrpc.SendInitialMetadataOperation(metadata, _NO_FLAGS),), _OPENED),
            ((cygrpc.ReceiveInitialMetadataOperation(_NO_FLAGS),), _ANSWERED),
            ((cygrpc.ReceiveStatusOnClientOperation(_NO_FLAGS),), _ENDED),
        )
        flags = cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS
        host = deadline = credentials = None
        self._call: Any = channel._channel.segregated_call(  # type: ignore[attr-defined]
            flags, method.encode(), host, deadline, metadata, credentials, opening
        )
        self._written: SimpleQueue[None] = SimpleQueue()
        self._has_ended = self._is_writing = False
        # Events, each counted by one thread: those that reading awaits, and those of writes.
        self._due, self._writes = len(opening), 0

    def write(self, frame: bytes) -> None:
        """Blocks while gRPC is busy with the frame before. Once the stream has ended, drop it."""
        if self._is_writing and not self._has_ended:
            self._written.get()
        operation = cygrpc.SendMessageOperation(frame, _NO_FLAGS)
        self._is_writing = not self._has_ended and self._call.operate((operation,), _WRITTEN)
        self._writes += self._is_writing

    def read(self, check: Callable[[Mapping[str, str]], None] | None = None) -> Generator[bytes]:
        """Yield frames, then raise the status. Writes complete only while this runs.

        `check` sees the server's headers before the first frame, and may raise.
        """
        is_reading, status = True, None
        headers: dict[str, str] = {}
        try:
            while is_reading or status is None:
                event = self._call.next_event()
                self._due -= 1
                if event.tag is _READ:
                    frame = event.batch_operations[0].message()
                    if frame is not None:
                        if check is not None:
                            check(headers)
                            check = None
                        yield frame
                    is_reading = frame is not None and self._ask_for_frame()
                elif event.tag is _WRITTEN:
                    self._written.put(None)
                elif event.tag is _ANSWERED:
                    headers = dict(event.batch_operations[0].initial_metadata() or ())
                    is_reading = self._ask_for_frame()
                elif event.tag is _ENDED:
                    status = event.batch_operations[0]
        finally:
            self._has_ended = True
            self._written.put(None)
        trailers = dict(status.trailing_metadata() or ())
        raise ConnectionEnded(status.code(), status.details() or "", trailers)

    def cancel(self) -> None:
        self._call.cancel(cygrpc.StatusCode.cancelled, "the session was closed")

    def close(self) -> None:
        """Once nobody reads or writes. gRPC frees a call only after its last event is taken."""
        self.cancel()
        for _ in range(self._due + self._writes):
            self._call.next_event()

    def _ask_for_frame(self) -> bool:
        is_asked = bool(self._call.operate((cygrpc.ReceiveMessageOperation(_NO_FLAGS),), _READ))
        self._due += is_asked
        return is_asked
