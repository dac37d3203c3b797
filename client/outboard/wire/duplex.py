"""A gRPC stream of raw frames, with one thread to write and one to read.

This is the one use of grpcio's lower layer, the same calls that its public streams make. Those
pass each frame through a third thread, and do not let the reader poll the socket itself.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from queue import SimpleQueue
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

_NO_FLAGS = 0
_OPENED, _WRITTEN, _READ, _ENDED = "opened", "written", "read", "ended"


class CallEnded(Exception):
    """A call's gRPC status, which for a session is never good news."""

    def __init__(self, code: int, details: str) -> None:
        super().__init__(code, details)
        self.code, self.details = code, details


class Duplex:
    def __init__(
        self, channel: grpc.Channel, method: str, metadata: Sequence[tuple[str, str]]
    ) -> None:
        opening = (
            ((cygrpc.SendInitialMetadataOperation(metadata, _NO_FLAGS),), _OPENED),
            ((cygrpc.ReceiveInitialMetadataOperation(_NO_FLAGS),), _OPENED),
            ((cygrpc.ReceiveStatusOnClientOperation(_NO_FLAGS),), _ENDED),
        )
        flags = cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS
        host = deadline = credentials = None
        self._call: Any = channel._channel.segregated_call(  # type: ignore[attr-defined]
            flags, method.encode(), host, deadline, metadata, credentials, opening
        )
        self._written: SimpleQueue[None] = SimpleQueue()
        self._has_ended = self._is_writing = False

    def write(self, frame: bytes) -> None:
        """Blocks while gRPC is busy with the frame before. Once the stream has ended, drop it."""
        if self._is_writing and not self._has_ended:
            self._written.get()
        operation = cygrpc.SendMessageOperation(frame, _NO_FLAGS)
        self._is_writing = not self._has_ended and self._call.operate((operation,), _WRITTEN)

    def read(self) -> Generator[bytes]:
        """Yield frames, then raise the status. Writes complete only while this runs."""
        is_reading, status = self._ask_for_frame(), None
        try:
            while is_reading or status is None:
                event = self._call.next_event()
                if event.tag is _READ:
                    frame = event.batch_operations[0].message()
                    if frame is not None:
                        yield frame
                    is_reading = frame is not None and self._ask_for_frame()
                elif event.tag is _WRITTEN:
                    self._written.put(None)
                elif event.tag is _ENDED:
                    status = event.batch_operations[0]
        finally:
            self._has_ended = True
            self._written.put(None)
        raise CallEnded(status.code(), status.details() or "")

    def cancel(self) -> None:
        self._call.cancel(cygrpc.StatusCode.cancelled, "the session was closed")

    def _ask_for_frame(self) -> bool:
        return bool(self._call.operate((cygrpc.ReceiveMessageOperation(_NO_FLAGS),), _READ))
