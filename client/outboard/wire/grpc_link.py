"""A link over one gRPC call, on a connection of its own."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from outboard.wire.channel import Channel
from outboard.wire.link import LinkEnded
from outboard_proto.addresses import Address
from outboard_proto.errors import Error

if TYPE_CHECKING:
    from outboard.wire.duplex import Duplex


class GrpcLink:
    def __init__(self, address: Address) -> None:
        self._channel = Channel(address)
        call = self._channel.open_session()
        self._calls: list[Duplex] = [call]
        self.write, self.read, self.cancel = call.write, call.read, call.cancel
        self.disown = self._channel.let_go_of_sockets

    def overtake(self, frame: bytes) -> None:
        with contextlib.suppress(ValueError):  # the channel has just been closed
            call = self._channel.open_session()
            call.write(frame)
            self._calls.append(call)

    def close(self) -> None:
        self._channel.close()
        while self._calls:
            self._calls.pop().close()

    def explain(self, ending: LinkEnded | None) -> Error:
        if ending is None:
            return self._channel.silence()
        return self._channel.explain(ending, is_session=True)
