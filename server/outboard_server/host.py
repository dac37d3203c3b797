"""What all sessions share."""

from __future__ import annotations

from outboard_proto import versions
from outboard_proto.v1.status_pb2 import ServerStatus
from outboard_server.compiler import Compiler
from outboard_server.eager import SharedOps
from outboard_server.roster import Roster
from outboard_server.settings import Settings
from outboard_server.tokens import TokenBook
from outboard_server.xla.backend import Backend


class Host:
    def __init__(self, backend: Backend, settings: Settings, tokens: TokenBook) -> None:
        self.backend = backend
        self.settings = settings
        self.tokens = tokens
        self.compiler = Compiler(backend, settings)
        self.ops = SharedOps(self, settings.data_dir)
        self.roster = Roster(self)
        self.sharded_launches = 0

    def status(self) -> ServerStatus:
        """Of every session, whatever its token."""
        sessions, executions = self.roster.status()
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
