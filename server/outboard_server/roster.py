"""The sessions that a server has: admitting them, finding them again, and seeing them out."""

from __future__ import annotations

import hmac
import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from cachetools import FIFOCache

from outboard_proto import errors, versions
from outboard_proto.errors import Error, FailedPrecondition, ResourceExhausted, Unavailable
from outboard_proto.v1.outboard_pb2 import Hello, Resume
from outboard_proto.v1.status_pb2 import SessionStatus
from outboard_server.access.rights import Token
from outboard_server.connection import Connection
from outboard_server.monitoring.logs import session_fields
from outboard_server.session import Session
from outboard_server.wire.link import Link

if TYPE_CHECKING:
    from outboard_server.host import Host

_log = logging.getLogger(__name__)

MAX_SESSIONS = 512
MAX_SESSIONS_PER_TOKEN = 256
MAX_VERDICTS = 4096
LEAVING_SECONDS = 2
"""How long an ended session's thread has to leave, and its client to read why it ended."""

_MAX_VERDICT_LENGTH = 2000


class _Verdict(NamedTuple):
    """Why a session ended, for a client that may not have heard."""

    secret: bytes
    token: Token
    code: int
    message: str


class Roster:
    def __init__(self, host: Host) -> None:
        self.refusal: Error | None = None
        """If set, what every new session gets."""
        self._host = host
        self._lock = threading.Lock()
        self._unlisted = threading.Condition(self._lock)
        self._connections: dict[str, Connection] = {}
        self._stuck: set[Connection] = set()  # ended, but each still has a thread
        self._leaving: set[Connection] = set()
        self._verdicts: FIFOCache[str, _Verdict] = FIFOCache(MAX_VERDICTS)
        self._past_executions = 0
        self.opened = self.resumed = 0

    def open(self, hello: Hello, link: Link, authenticate: Callable[[], Token], peer: str) -> None:
        """Start a session. `authenticate` returns the caller's token if it is live, or raises."""
        if hello.protocol_version != versions.PROTOCOL:
            raise FailedPrecondition(
                f"the client speaks protocol {hello.protocol_version} and the server, Outboard "
                f"{versions.OUTBOARD}, speaks {versions.PROTOCOL}; install the same on both"
            )
        versions.check_pair(hello.jaxlib_version, self._host.backend.jaxlib_version)
        token = authenticate()
        with self._lock:
            self._check_room(token)
            self.opened += 1
            id = str(self.opened)
            connection = Connection(id, hello, token, self._host, link, self._see_out)
            self._connections[id] = connection
        name = connection.session.status().name
        _log.info(
            "session %s opened: %r, with the token %r, from %s",
            *(id, name, token.name, peer),
            extra=session_fields(connection.session, "opened", session_name=name, peer=peer),
        )
        # It asks again. A revocation either came before that, or finds the session listed.
        connection.start(authenticate)

    def resume(self, request: Resume, link: Link, token: Token, peer: str) -> None:
        """Move a session to a new link, or end it if its client says goodbye."""

        def is_its_client(secret: bytes, opener: Token) -> bool:
            knows_secret = bool(secret) and hmac.compare_digest(secret, request.secret)
            return knows_secret and (opener.name, opener.digest) == (token.name, token.digest)

        with self._lock:
            connection = self._connections.get(request.session_id)
            verdict = self._verdicts.get(request.session_id)
        if connection and is_its_client(connection.secret, connection.session.token):
            if request.goodbye:
                connection.end(None)
            connection.resume(link, request)
            if connection.tether.latest is link:
                self._note_resume(connection.session, peer)
        elif verdict and is_its_client(verdict.secret, verdict.token):
            raise errors.from_code(verdict.code, verdict.message)
        else:
            raise Unavailable(
                "the server does not know this session; it has restarted, or ended the session "
                "long ago"
            )

    def end(self, chosen: Callable[[Session], bool], reason: Error) -> list[Session]:
        """End the chosen sessions, tell their clients why, and return them.

        They have been freed by then, unless that takes more than `LEAVING_SECONDS`.
        """
        with self._lock:
            ended = [each for each in self._connections.values() if chosen(each.session)]
        for connection in ended:
            connection.end(reason)
        sessions = [connection.session for connection in ended]
        with self._lock:
            self._unlisted.wait_for(lambda: not any(s.id in self._connections for s in sessions))
        return sessions

    def sessions(self) -> list[Session]:
        with self._lock:
            return [connection.session for connection in self._connections.values()]

    def status(self) -> tuple[list[SessionStatus], int]:
        """Each session's, and the number of executions since the server started."""
        self._host.dispatcher.charge_running()
        with self._lock:
            sessions = [connection.status() for connection in self._connections.values()]
            return sessions, self._past_executions + sum(each.executions for each in sessions)

    def _note_resume(self, session: Session, peer: str) -> None:
        with self._lock:
            self.resumed += 1
        fields = session_fields(session, "resumed", peer=peer)
        _log.info("session %s resumed, from %s", session.id, peer, extra=fields)

    def _check_room(self, token: Token) -> None:
        if self.refusal is not None:
            raise self.refusal.anew()
        everyone = [each for each in self._connections.values() if not each.tether.is_over]
        everyone += self._stuck
        own = [each for each in everyone if each.session.token.name == token.name]
        for who, held, limit in (
            (f"the token {token.name!r}", own, MAX_SESSIONS_PER_TOKEN),
            ("the server", everyone, MAX_SESSIONS),
        ):
            if len(held) >= limit:
                stuck = sum(each in self._stuck for each in held)
                lost = sum(each.session.is_lost and each not in self._stuck for each in held)
                raise ResourceExhausted(
                    f"{who} already has its limit of {limit} sessions, of which {lost} wait for a "
                    f"lost client and {stuck} have ended inside a program that still runs"
                )

    def _see_out(self, connection: Connection) -> None:
        """On threads of its own, since the session's may never let go of it."""
        with self._lock:
            self._leaving.add(connection)
        overdue = threading.Timer(LEAVING_SECONDS, self._give_up_on, [connection])
        overdue.daemon = True
        overdue.start()
        arguments = connection, overdue
        threading.Thread(None, self._free, "outboard-free", arguments, daemon=True).start()

    def _free(self, connection: Connection, overdue: threading.Timer) -> None:
        if connection.session.status().queued:
            self._host.vitals.note_abandoned_work()
        connection.session.close()
        self._unlist(connection)
        connection.has_stopped.wait()
        connection.tether.latest.when_over(overdue.cancel)
        with self._lock:
            self._leaving.remove(connection)
            self._stuck.discard(connection)

    def _give_up_on(self, connection: Connection) -> None:
        connection.tether.latest.drop()
        with self._lock:
            if is_stuck := connection in self._leaving:
                self._stuck.add(connection)
        self._unlist(connection)
        if is_stuck:
            _log.warning(
                "session %s has ended, but one of its threads is still inside a program; until "
                "that returns, it counts against the limits on sessions",
                connection.session.id,
                extra=session_fields(connection.session, "stuck"),
            )

    def _unlist(self, connection: Connection) -> None:
        session, reason = connection.session, connection.tether.verdict
        why = "" if reason is None else str(reason)[:_MAX_VERDICT_LENGTH]
        with self._lock:
            if self._connections.pop(session.id, None) is None:
                return
            self._past_executions += session.executions
            if connection.secret and reason is not None:
                verdict = _Verdict(connection.secret, session.token, reason.code, why)
                self._verdicts[session.id] = verdict
            self._unlisted.notify_all()
        fields = session_fields(session, "closed", executions=session.executions, reason=why)
        _log.info("session %s closed%s", session.id, why and f": {why}", extra=fields)
