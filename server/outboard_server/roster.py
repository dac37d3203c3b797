"""The sessions that a server has: admitting them, and ending them."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from outboard_proto import framing, versions
from outboard_proto.errors import Error, FailedPrecondition, ResourceExhausted
from outboard_proto.v1.outboard_pb2 import Hello, Replies, Welcome
from outboard_proto.v1.status_pb2 import SessionStatus
from outboard_server.connection import Connection, Link
from outboard_server.rights import Token
from outboard_server.session import Session

if TYPE_CHECKING:
    from outboard_server.host import Host

_log = logging.getLogger(__name__)

MAX_SESSIONS = 512


class Roster:
    def __init__(self, host: Host) -> None:
        self.refusal: Error | None = None
        """If set, what every new session gets."""
        self._host = host
        self._lock = threading.Lock()
        self._connections: dict[str, Connection] = {}
        self._ids = itertools.count(1)
        self._past_executions = 0

    def open(self, hello: Hello, token: Token, link: Link) -> Connection:
        backend = self._host.backend
        if hello.protocol_version != versions.PROTOCOL:
            raise FailedPrecondition(
                f"the client speaks protocol {hello.protocol_version} and the server, Outboard "
                f"{versions.OUTBOARD}, speaks {versions.PROTOCOL}; install the same on both"
            )
        versions.check_pair(hello.jaxlib_version, backend.jaxlib_version)
        with self._lock:
            if self.refusal is not None:
                raise type(self.refusal)(*self.refusal.args)
            if len(self._connections) >= MAX_SESSIONS:
                raise ResourceExhausted(
                    f"the server already has its limit of {MAX_SESSIONS} sessions"
                )
            id = str(next(self._ids))
            connection = self._connections[id] = Connection(id, hello, token, self._host, link)
        _log.info("session %s opened: %r", id, connection.session.status().name)
        welcome = Welcome(
            protocol_version=versions.PROTOCOL,
            session_id=id,
            outboard_version=versions.OUTBOARD,
            jaxlib_version=backend.jaxlib_version,
            platform=backend.description,
            credit=connection.session.first_credit(),
        )
        link.send(framing.encode(Replies(welcome=welcome)))
        return connection

    def close(self, connection: Connection) -> None:
        session = connection.session
        session.close()
        with self._lock:
            if self._connections.pop(session.id, None) is None:
                return
            self._past_executions += session.executions
        _log.info("session %s closed", session.id)

    def end(self, chosen: Callable[[Session], bool], reason: Error) -> list[Session]:
        """End the chosen sessions, tell their clients why, and return them."""
        with self._lock:
            ended = [each for each in self._connections.values() if chosen(each.session)]
        for connection in ended:
            connection.end(reason)
            self.close(connection)
        return [connection.session for connection in ended]

    def sessions(self) -> list[Session]:
        with self._lock:
            return [connection.session for connection in self._connections.values()]

    def status(self) -> tuple[list[SessionStatus], int]:
        """Each session's, and the number of executions since the server started."""
        with self._lock:
            sessions = [connection.status() for connection in self._connections.values()]
            return sessions, self._past_executions + sum(each.executions for each in sessions)
