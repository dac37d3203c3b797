"""A session's life: the thread that takes its commands, the wait for a lost client, and its end."""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from outboard_proto import framing, processes, versions
from outboard_proto.errors import Error, Internal, Unavailable
from outboard_proto.v1.outboard_pb2 import Batch, Hello, Resume, Welcome
from outboard_proto.v1.status_pb2 import SessionStatus
from outboard_server.access.rights import Token
from outboard_server.monitoring.logs import session_fields
from outboard_server.session import Session
from outboard_server.transport.connection import Connection as ClientConnection
from outboard_server.transport.replies import ReplyStream
from outboard_server.transport.resumable_stream import ResumableStream

if TYPE_CHECKING:
    from outboard_server.host import Host

_log = logging.getLogger(__name__)

_FIRST_LOOK_SECONDS, _LAST_LOOK_SECONDS = 0.005, 2


class Connection:
    """One thread takes the commands, from first to last, whichever link brings them.

    So a client can resume while that thread is in the middle of a batch.
    """

    def __init__(
        self,
        id: str,
        hello: Hello,
        token: Token,
        host: Host,
        link: ClientConnection,
        on_end: Callable[[Connection], None],
    ) -> None:
        self._grace = host.settings.resume_grace
        self.secret = secrets.token_bytes(32) if hello.can_resume and self._grace > 0 else b""
        self.has_stopped = threading.Event()
        """Set once its thread has left the session for good."""
        self._on_end = on_end
        self._client = processes.if_visible(hello.process)
        self._wait_is_over = threading.Event()
        self.stream = ResumableStream(link, bool(self.secret), self._note_loss, self.end)
        self._replies = ReplyStream(self.stream.send)
        self._unreported_commands = self._unreported_bytes = 0
        self.session = Session(id, hello, token, host, self._replies, self.fault)

    def start(self, authenticate: Callable[[], object]) -> None:
        """Welcome the client and begin to take its commands, unless `authenticate` objects."""
        session = self.session
        try:
            authenticate()
            welcome = Welcome(
                protocol_version=versions.PROTOCOL,
                session_id=session.id,
                outboard_version=versions.OUTBOARD,
                jaxlib_version=session.backend.jaxlib_version,
                platform=session.backend.description,
                credit=session.first_credit(),
            )
            if self.secret:
                welcome.MergeFrom(
                    Welcome(
                        secret=self.secret,
                        grace_seconds=self._grace,
                        process=processes.this_process(),
                    )
                )
            self.stream.begin(welcome)
            threading.Thread(target=self._serve, name="outboard-session", daemon=True).start()
        except Exception as error:
            self._end_for(error)
            self.has_stopped.set()

    def resume(self, link: ClientConnection, request: Resume) -> None:
        """Blocks while the client does not read what it has missed."""
        try:
            if self.stream.resume(link, request):
                return
        except Error as error:
            self.end(error)
        if self.stream.is_over:
            link.end(self.stream.close_reason)
        else:
            link.drop()

    def end(self, reason: Error | None) -> None:
        """With no reason, the client wished it or is no more. Never blocks."""
        if self.stream.end(reason):
            self._wait_is_over.set()
            self.session.interrupt()
            self._on_end(self)

    def fault(self, fault: Exception) -> None:
        """End the session because of a bug in the server."""
        _log.error(
            "session %s failed",
            self.session.id,
            exc_info=fault,
            extra=session_fields(self.session, "crash"),
        )
        self.end(Internal(f"the server failed: {fault!r}"))

    def status(self) -> SessionStatus:
        status = self.session.status()
        status.transport = self.stream.latest.transport_name
        return status

    def _serve(self) -> None:
        try:
            self.session.backend.isolate_thread()
            while arrival := self.stream.receive(self._place):
                self._take(*arrival)
                del arrival  # or an idle session would keep its last frame
        except Exception as error:
            self._end_for(error)
        self.has_stopped.set()

    def _place(self, message: bytes, size: int) -> memoryview | None:
        return self.session.uploads.transfers.place(
            framing.decode(Batch, message)[0].commands, size
        )

    def _end_for(self, error: Exception) -> None:
        if isinstance(error, Error):
            self.end(error)
        else:
            self.fault(error)

    def _take(self, batch: Batch, data: memoryview, size: int) -> None:
        replies, take = self._replies, self.session.take
        for command, piece in framing.with_data(batch.commands, data):
            take(command, piece)
            replies.acknowledged += 1
            if replies.is_full:
                replies.flush(wait=True)
        self._unreported_commands += len(batch.commands)
        self._unreported_bytes += size
        if (
            self._unreported_commands >= framing.ACKNOWLEDGE_COMMANDS
            or self._unreported_bytes >= framing.ACKNOWLEDGE_BYTES
        ):
            self._unreported_commands = self._unreported_bytes = 0
            replies.report_progress()
        self.session.catch_up()

    def _note_loss(self, is_lost: bool) -> None:
        self.session.is_lost = is_lost
        self._wait_is_over.set()
        if is_lost:
            self._wait_is_over = over = threading.Event()
            threading.Thread(
                None, self._await_client, "outboard-grace", [over], daemon=True
            ).start()

    def _await_client(self, over: threading.Event) -> None:
        _log.info(
            "session %s lost its connection",
            self.session.id,
            extra=session_fields(self.session, "lost"),
        )
        deadline, pause = time.monotonic() + self._grace, _FIRST_LOOK_SECONDS
        # A killed process closes its sockets a moment before it is seen to have ended.
        while not processes.has_ended(self._client):
            if (left := deadline - time.monotonic()) <= 0:
                grace = f"{self._grace:g} seconds, the server's --resume-grace"
                self.end(Unavailable(f"this client was away for more than {grace}"))
                return
            if over.wait(min(left, pause if self._client else threading.TIMEOUT_MAX)):
                return
            pause = min(2 * pause, _LAST_LOOK_SECONDS)
        self.end(None)
