"""A connection that begins on a gRPC call, and moves to a faster transport if the client opens one.

The call stays open. It still notices silence, and carries the server's close reason.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from outboard_proto import framing, transports
from outboard_proto.errors import Error, InvalidArgument
from outboard_proto.framing import Placer, RawFrame
from outboard_proto.transports import SocketTransport
from outboard_proto.v1.outboard_pb2 import Replies, Welcome
from outboard_server.transport.connection import Connection

if TYPE_CHECKING:
    from outboard_server.transport.socket_listeners import SocketListeners


class UpgradingConnection:
    def __init__(
        self, call: Connection, listeners: SocketListeners, wanted: Collection[str], peer: str
    ) -> None:
        self.transport_name = call.transport_name
        self._call, self._listeners, self._wanted, self._peer = call, listeners, wanted, peer
        self._transport: SocketTransport | None = None
        self._has_offered = self._has_switched = self._is_over = False
        self._sending = threading.Lock()
        call.when_over(self._release)

    def attach(self, transport: SocketTransport) -> None:
        self._transport = transport
        if self._is_over:
            self._release()

    def send(self, frame: RawFrame) -> None:
        with self._sending:
            if not self._has_switched:
                self._call.send(frame if self._has_offered else self._with_offer(frame))
            elif (transport := self._transport) is not None:
                is_large = len(frame) > transport.largest_frame
                try:
                    transport.send(transports.SWITCH if is_large else frame)
                except OSError:
                    if not self._is_over:  # or this would overtake the close reason
                        self.drop()
                if is_large:
                    self._call.send(frame)

    def receive(self, timeout: float | None = None, place: Placer | None = None) -> RawFrame | None:
        if not self._has_switched:
            if (frame := self._call.receive(timeout)) != transports.SWITCH:
                return frame
            self._switch()
        if (transport := self._transport) is None:
            return None
        try:
            frame = transport.receive(place)
        except OSError:
            return None
        return self._call.receive() if frame == transports.SWITCH else frame

    def when_over(self, callback: Callable[[], None]) -> None:
        self._call.when_over(callback)

    def end(self, reason: Error | None, closes_session: bool = True) -> None:
        self._is_over = True
        self._call.end(reason, closes_session)
        self._release()

    def drop(self) -> None:
        self._call.drop()
        self._release()

    def _with_offer(self, welcome: RawFrame) -> bytes:
        """Protobuf merges messages that lie end to end."""
        self._has_offered = True
        offer = self._listeners.offer(self._wanted, self._peer, self.attach, self._call.when_over)
        return bytes(welcome) + framing.encode(Replies(welcome=Welcome(lanes=offer)))

    def _switch(self) -> None:
        if (transport := self._transport) is None:
            if self._is_over:
                return
            raise InvalidArgument("the client has switched to a lane that it has not opened")
        with self._sending:
            self.transport_name, self._has_switched = transport.name, True
            self._call.send(transports.SWITCH)

    def _release(self) -> None:
        self._is_over = True
        transport, self._transport = self._transport, None
        if transport is not None:
            transport.shut()
