"""A session's conversation with its client: frames in order, and acknowledgements back."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Protocol

from outboard_proto import framing
from outboard_proto.errors import Error, Internal, InvalidArgument
from outboard_proto.v1.outboard_pb2 import Batch, Hello
from outboard_proto.v1.status_pb2 import SessionStatus
from outboard_server.replies import ReplyStream
from outboard_server.rights import Token
from outboard_server.session import Session

if TYPE_CHECKING:
    from outboard_server.host import Host

_log = logging.getLogger(__name__)


class Link(Protocol):
    """The connection to a client, whatever carries it."""

    transport: str

    def send(self, frame: bytes) -> None:
        """Called by one thread at a time. May block."""

    def end(self, error: Error | None) -> None:
        """Tell the client that its session is over, and why."""


class Connection:
    def __init__(self, id: str, hello: Hello, token: Token, host: Host, link: Link) -> None:
        self._link = link
        self._replies = ReplyStream(link.send)
        self._unreported_commands = self._unreported_bytes = 0
        self.session = Session(id, hello, token, host, self._replies, self.fault)

    def receive(self, frame: bytes) -> None:
        batch, data = framing.decode(Batch, frame)
        replies, take = self._replies, self.session.take
        if batch.sequence != replies.acknowledged and batch.HasField("sequence"):
            raise InvalidArgument(
                f"a batch has sequence {batch.sequence}, but {replies.acknowledged} commands "
                "came before it"
            )
        for command, piece in framing.with_data(batch.commands, data):
            take(command, piece)
            replies.acknowledged += 1
            if replies.is_full:
                replies.flush(wait=True)
        self._unreported_commands += len(batch.commands)
        self._unreported_bytes += len(data)
        if (
            self._unreported_commands >= framing.ACKNOWLEDGE_COMMANDS
            or self._unreported_bytes >= framing.ACKNOWLEDGE_BYTES
        ):
            self._unreported_commands = self._unreported_bytes = 0
            replies.report_progress()
        self.session.catch_up()

    def end(self, reason: Error) -> None:
        self._link.end(reason)

    def fault(self, fault: Exception) -> None:
        """End the session because of a bug in the server."""
        _log.error("session %s failed", self.session.id, exc_info=fault)
        self.end(Internal(f"the server failed: {fault!r}"))

    def status(self) -> SessionStatus:
        status = self.session.status()
        status.transport = self._link.transport
        return status
