"""What all sessions share: the backend, the compiler and the list of sessions."""

from __future__ import annotations

import itertools
import logging
import threading
from pathlib import Path

from outboard_proto import framing, versions
from outboard_proto.errors import FailedPrecondition, ResourceExhausted
from outboard_proto.v1.outboard_pb2 import Hello, Replies, Welcome
from outboard_proto.v1.status_pb2 import ServerStatus
from outboard_server.compiler import Compiler
from outboard_server.eager import SharedOps
from outboard_server.session import Link, Session
from outboard_server.xla.backend import Backend

_log = logging.getLogger(__name__)

MAX_SESSIONS = 512


class Host:
    def __init__(self, backend: Backend, data_dir: Path | None) -> None:
        self.backend = backend
        self.compiler = Compiler(backend)
        self.ops = SharedOps(self, data_dir)
        self.sharded_launches = 0
        self._lock = threading.Lock()
        self._sessions: dict[str, Session] = {}
        self._ids = itertools.count(1)
        self._past_executions = 0

    def open_session(self, hello: Hello, link: Link) -> Session:
        if hello.protocol_version != versions.PROTOCOL:
            raise FailedPrecondition(
                f"the client speaks protocol {hello.protocol_version} and the server, Outboard "
                f"{versions.OUTBOARD}, speaks {versions.PROTOCOL}; install the same on both"
            )
        versions.check_pair(hello.jaxlib_version, self.backend.jaxlib_version)
        with self._lock:
            if len(self._sessions) >= MAX_SESSIONS:
                raise ResourceExhausted(
                    f"the server already has its limit of {MAX_SESSIONS} sessions"
                )
            session = Session(str(next(self._ids)), hello, self, link)
            self._sessions[session.id] = session
        _log.info("session %s opened: %r", session.id, session.status().name)
        welcome = Welcome(
            protocol_version=versions.PROTOCOL,
            session_id=session.id,
            outboard_version=versions.OUTBOARD,
            jaxlib_version=self.backend.jaxlib_version,
            platform=self.backend.description,
        )
        link.send(framing.encode(Replies(welcome=welcome)))
        return session

    def close_session(self, session: Session) -> None:
        session.close()
        with self._lock:
            del self._sessions[session.id]
            self._past_executions += session.executions
        _log.info("session %s closed", session.id)

    def status(self) -> ServerStatus:
        with self._lock:
            sessions = [session.status() for session in self._sessions.values()]
            executions = self._past_executions + sum(session.executions for session in sessions)
        return ServerStatus(
            outboard_version=versions.OUTBOARD,
            jaxlib_version=self.backend.jaxlib_version,
            platform=self.backend.platform,
            devices=self.backend.description.devices,
            bytes_in_use=self.ops.device_bytes() + sum(each.bytes_in_use for each in sessions),
            compilations=self.compiler.compilations,
            executions=executions,
            sessions=sessions,
        )
