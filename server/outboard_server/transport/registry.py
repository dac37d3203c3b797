"""The session registry: opening sessions, finding them again, and closing them."""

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
from outboard_server.connection import Connection as SessionRunner
from outboard_server.monitoring.logs import session_fields
from outboard_server.session import Session
from outboard_server.transport.connection import Connection

if TYPE_CHECKING:
    from outboard_server.host import Host

_log = logging.getLogger(__name__)

MAX_SESSIONS = 512
MAX_SESSIONS_PER_TOKEN = 256
MAX_CLOSE_REASONS = 4096
LEAVING_SECONDS = 2
"""How long an ended session's thread has to leave, and its client to read why it ended."""

_MAX_REASON_LENGTH = 2000


class _CloseReason(NamedTuple):
    """Why a session ended, for a client that may not have heard."""

    secret: bytes
    token: Token
    code: int
    message: str


class SessionRegistry:
    def __init__(self, host: Host) -> None:
        self.refusal: Error | None = None
        """If set, what every new session gets."""
        self._host = host
        self._lock = threading.Lock()
        self._unlisted = threading.Condition(self._lock)
        self._runners: dict[str, SessionRunner] = {}
        self._stuck: set[SessionRunner] = set()  # ended, but each still has a thread
        self._leaving: set[SessionRunner] = set()
        self._close_reasons: FIFOCache[str, _CloseReason] = FIFOCache(MAX_CLOSE_REASONS)
        self._past_executions = 0
        self.opened = self.resumed = 0

    def open(
        self, hello: Hello, connection: Connection, authenticate: Callable[[], Token], peer: str
    ) -> None:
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
            runner = SessionRunner(id, hello, token, self._host, connection, self._see_out)
            self._runners[id] = runner
        name = runner.session.status().name
        _log.info(
            "session %s opened: %r, with the token %r, from %s",
            *(id, name, token.name, peer),
            extra=session_fields(runner.session, "opened", session_name=name, peer=peer),
        )
        # It asks again. A revocation either came before that, or finds the session listed.
        runner.start(authenticate)

    def resume(self, request: Resume, connection: Connection, token: Token, peer: str) -> None:
        """Move a session to a new connection, or end it if its client says goodbye."""

        def is_its_client(secret: bytes, opener: Token) -> bool:
            knows_secret = bool(secret) and hmac.compare_digest(secret, request.secret)
            return knows_secret and (opener.name, opener.digest) == (token.name, token.digest)

        with self._lock:
            runner = self._runners.get(request.session_id)
            close_reason = self._close_reasons.get(request.session_id)
        if runner and is_its_client(runner.secret, runner.session.token):
            if request.goodbye:
                runner.end(None)
            runner.resume(connection, request)
            if runner.stream.latest is connection:
                self._note_resume(runner.session, peer)
        elif close_reason and is_its_client(close_reason.secret, close_reason.token):
            raise errors.from_code(close_reason.code, close_reason.message)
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
            ended = [each for each in self._runners.values() if chosen(each.session)]
        for runner in ended:
            runner.end(reason)
        sessions = [runner.session for runner in ended]
        with self._lock:
            self._unlisted.wait_for(lambda: not any(s.id in self._runners for s in sessions))
        return sessions

    def sessions(self) -> list[Session]:
        with self._lock:
            return [runner.session for runner in self._runners.values()]

    def status(self) -> tuple[list[SessionStatus], int]:
        """Each session's, and the number of executions since the server started."""
        self._host.dispatcher.charge_running()
        with self._lock:
            sessions = [runner.status() for runner in self._runners.values()]
            return sessions, self._past_executions + sum(each.executions for each in sessions)

    def _note_resume(self, session: Session, peer: str) -> None:
        with self._lock:
            self.resumed += 1
        fields = session_fields(session, "resumed", peer=peer)
        _log.info("session %s resumed, from %s", session.id, peer, extra=fields)

    def _check_room(self, token: Token) -> None:
        if self.refusal is not None:
            raise self.refusal.anew()
        everyone = [each for each in self._runners.values() if not each.stream.is_over]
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

    def _see_out(self, runner: SessionRunner) -> None:
        """On threads of its own, since the session's may never let go of it."""
        with self._lock:
            self._leaving.add(runner)
        overdue = threading.Timer(LEAVING_SECONDS, self._give_up_on, [runner])
        overdue.daemon = True
        overdue.start()
        arguments = runner, overdue
        threading.Thread(None, self._free, "outboard-free", arguments, daemon=True).start()

    def _free(self, runner: SessionRunner, overdue: threading.Timer) -> None:
        if runner.session.status().queued:
            self._host.vitals.note_abandoned_work()
        runner.session.close()
        self._unlist(runner)
        runner.has_stopped.wait()
        runner.stream.latest.when_over(overdue.cancel)
        with self._lock:
            self._leaving.remove(runner)
            self._stuck.discard(runner)

    def _give_up_on(self, runner: SessionRunner) -> None:
        runner.stream.latest.drop()
        with self._lock:
            if is_stuck := runner in self._leaving:
                self._stuck.add(runner)
        self._unlist(runner)
        if is_stuck:
            _log.warning(
                "session %s has ended, but one of its threads is still inside a program; until "
                "that returns, it counts against the limits on sessions",
                runner.session.id,
                extra=session_fields(runner.session, "stuck"),
            )

    def _unlist(self, runner: SessionRunner) -> None:
        session, reason = runner.session, runner.stream.close_reason
        why = "" if reason is None else str(reason)[:_MAX_REASON_LENGTH]
        with self._lock:
            if self._runners.pop(session.id, None) is None:
                return
            self._past_executions += session.executions
            if runner.secret and reason is not None:
                close_reason = _CloseReason(runner.secret, session.token, reason.code, why)
                self._close_reasons[session.id] = close_reason
            self._unlisted.notify_all()
        fields = session_fields(session, "closed", executions=session.executions, reason=why)
        _log.info("session %s closed%s", session.id, why and f": {why}", extra=fields)
