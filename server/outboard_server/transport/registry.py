"""The session registry: opening sessions, finding them again, and closing them."""

from __future__ import annotations

import hmac
import logging
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from cachetools import FIFOCache

from outboard_proto import errors, versions
from outboard_proto.errors import Error, FailedPrecondition, ResourceExhausted, Unavailable
from outboard_proto.v1.outboard_pb2 import Hello, Resume
from outboard_proto.v1.status_pb2 import SessionStatus
from outboard_server.access.rights import Token
from outboard_server.session.tasks import Caller
from outboard_server.transport.connection import Connection
from outboard_server.transport.session import Server, Session

_log = logging.getLogger(__name__)

MAX_SESSIONS = 512
MAX_SESSIONS_PER_TOKEN = 256
MAX_CLOSE_REASONS = 4096
LEAVING_SECONDS = 2
"""How long an ended session's work has to stop, and its client to read why it ended."""

_MAX_REASON_LENGTH = 2000


class _CloseReason(NamedTuple):
    """Why a session ended, for a client that may not have heard."""

    secret: bytes
    token: Token
    code: int
    message: str


class SessionRegistry:
    def __init__(self, server: Server, on_stop: Callable[[], None] = lambda: None) -> None:
        self.refusal: Error | None = None
        """If set, what every new session gets."""
        self.opened = self.resumed = self.evicted = 0
        self._server, self._on_stop = server, on_stop
        self._lock = threading.Lock()
        self._sessions: dict[str, Session] = {}
        self._leaving: dict[Session, threading.Timer] = {}
        self._stuck: set[Session] = set()  # ended long since, but a program of each still runs
        self._close_reasons: FIFOCache[str, _CloseReason] = FIFOCache(MAX_CLOSE_REASONS)
        self._past_executions = 0

    def open(
        self, hello: Hello, connection: Connection, authenticate: Callable[[], Token], peer: str
    ) -> None:
        """Start a session. `authenticate` returns the caller's token if it is live, or raises."""
        if hello.protocol_version != versions.PROTOCOL:
            raise FailedPrecondition(
                f"the client speaks protocol {hello.protocol_version} and the server, Outboard "
                f"{versions.OUTBOARD}, speaks {versions.PROTOCOL}; install the same on both"
            )
        versions.check_pair(hello.jaxlib_version, self._server.welcome.jaxlib_version)
        token = authenticate()
        with self._lock:
            self._check_room(token)
            self.opened += 1
            caller = Caller(str(self.opened), token, hello.jaxlib_version)
            session = Session(caller, hello, self._server, connection, self._unlist, self._forget)
            self._sessions[session.id] = session
        _log.info(
            "session %s opened: %r, with the token %r, from %s",
            *(session.id, session.name, token.name, peer),
            extra=session.log_fields("opened", session_name=session.name, peer=peer),
        )
        # It asks again. A revocation either came before that, or finds the session listed.
        session.start(authenticate)

    def resume(self, request: Resume, connection: Connection, token: Token, peer: str) -> None:
        """Move a session to a new connection, or end it if its client says goodbye."""

        def is_its_client(secret: bytes, opener: Token) -> bool:
            knows_secret = bool(secret) and hmac.compare_digest(secret, request.secret)
            return knows_secret and (opener.name, opener.digest) == (token.name, token.digest)

        with self._lock:
            session = self._sessions.get(request.session_id)
            close_reason = self._close_reasons.get(request.session_id)
        if session and is_its_client(session.secret, session.token):
            session.resume(connection, request)
            if session.stream.latest is connection:
                with self._lock:
                    self.resumed += 1
                fields = session.log_fields("resumed", peer=peer)
                _log.info("session %s resumed, from %s", session.id, peer, extra=fields)
        elif close_reason and is_its_client(close_reason.secret, close_reason.token):
            raise errors.from_code(close_reason.code, close_reason.message)
        else:
            raise Unavailable(
                "the server does not know this session; it has restarted, or ended the session "
                "long ago"
            )

    def evict(self, sessions: Iterable[Session], reason: Error) -> None:
        """End sessions against their clients' will. Only their running programs keep any memory."""
        for session in sessions:
            if session.id in self._sessions:
                with self._lock:
                    self.evicted += 1
                fields = session.log_fields("evicted")
                _log.info("ending session %s: %s", session.id, reason, extra=fields)
                session.end(reason)

    def sessions(self) -> list[Session]:
        with self._lock:
            return list(self._sessions.values())

    def status(self) -> tuple[list[SessionStatus], int]:
        """Each session's, and the number of executions since the server started."""
        with self._lock:
            sessions = [session.status() for session in self._sessions.values()]
            return sessions, self._past_executions + sum(each.executions for each in sessions)

    def _check_room(self, token: Token) -> None:
        if self.refusal is not None:
            raise self.refusal.anew()
        everyone = [each for each in self._sessions.values() if not each.stream.is_over]
        everyone += self._stuck
        own = [each for each in everyone if each.token.id == token.id]
        for who, held, limit in (
            (f"the token {token.name!r}", own, MAX_SESSIONS_PER_TOKEN),
            ("the server", everyone, MAX_SESSIONS),
        ):
            if len(held) >= limit:
                stuck = sum(each in self._stuck for each in held)
                lost = sum(each not in self._stuck and each.status().is_lost for each in held)
                raise ResourceExhausted(
                    f"{who} already has its limit of {limit} sessions, of which {lost} wait for a "
                    f"lost client and {stuck} have ended inside a program that still runs"
                )

    def _unlist(self, session: Session) -> None:
        reason, executions = session.stream.close_reason, session.status().executions
        why = "" if reason is None else str(reason)[:_MAX_REASON_LENGTH]
        with self._lock:
            if self._sessions.pop(session.id, None) is None:
                return
            self._past_executions += executions
            if session.secret and reason is not None:
                close_reason = _CloseReason(session.secret, session.token, reason.code, why)
                self._close_reasons[session.id] = close_reason
            self._leaving[session] = timer = threading.Timer(LEAVING_SECONDS, self._drop, [session])
        timer.daemon = True
        timer.start()
        fields = session.log_fields("closed", executions=executions, reason=why)
        _log.info("session %s closed%s", session.id, why and f": {why}", extra=fields)
        if session.runner.has_stopped.is_set():
            self._forget(session)

    def _forget(self, session: Session) -> None:
        with self._lock:
            self._stuck.discard(session)
            timer = self._leaving.pop(session, None)
        if timer is not None:
            session.stream.latest.when_over(timer.cancel)
            self._on_stop()

    def _drop(self, session: Session) -> None:
        session.stream.latest.drop()
        with self._lock:
            if session not in self._leaving:
                return
            self._stuck.add(session)
        _log.warning(
            "session %s has ended, but one of its threads is still inside a program; until "
            "that returns, it counts against the limits on sessions",
            session.id,
            extra=session.log_fields("stuck"),
        )
