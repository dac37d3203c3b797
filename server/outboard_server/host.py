"""What all sessions share."""

from __future__ import annotations

import secrets
from collections.abc import Callable

from outboard_proto import versions
from outboard_proto.v1.status_pb2 import ServerStatus, TokenStatus
from outboard_server.access.authentication import RefusalLog
from outboard_server.access.enforcement import Enforcer
from outboard_server.access.eviction import Evictor
from outboard_server.access.tokens import TokenBook
from outboard_server.compiler import Compiler
from outboard_server.eager import SharedOps
from outboard_server.memory.pools import Pools
from outboard_server.monitoring.meters import Meters
from outboard_server.process.vitals import Vitals
from outboard_server.scheduling.dispatcher import Dispatcher
from outboard_server.settings import Settings
from outboard_server.transport.registry import SessionRegistry
from outboard_server.xla.backend import Backend


class Host:
    def __init__(
        self, backend: Backend, settings: Settings, tokens: TokenBook, refusals: RefusalLog
    ) -> None:
        self.backend = backend
        self.settings = settings
        self.tokens = tokens
        self.meters = Meters()
        self.compiler = Compiler(backend, settings)
        self.pools = Pools(backend, settings)
        self.dispatcher = Dispatcher(backend.devices, runs_in_order=backend.platform != "cpu")
        self.ops = SharedOps(self)
        self.vitals = Vitals(self)
        self.registry = SessionRegistry(self)
        self.evictor = Evictor(self)
        self.enforcer = Enforcer(self)
        self.refusals = refusals
        self.sharded_launches = 0
        self._instance = secrets.token_hex(8)
        self.on_stopping: Callable[[], object] = lambda: None

    def status(self) -> ServerStatus:
        """Of every session, whatever its token."""
        sessions, executions = self.registry.status()
        pools, tokens = self.pools.status(), self._token_status()
        return ServerStatus(
            instance=self._instance,
            outboard_version=versions.OUTBOARD,
            jaxlib_version=self.backend.jaxlib_version,
            platform=self.backend.platform,
            devices=self.backend.description.devices,
            bytes_in_use=sum(pool.bytes_in_use for pool in pools),
            bytes_swapped=sum(token.bytes_swapped for token in tokens),
            pools=pools,
            tokens=tokens,
            compilations=self.compiler.compilations,
            executions=executions,
            sessions=sessions,
        )

    def _token_status(self) -> list[TokenStatus]:
        seconds = self.enforcer.seconds_by_token()
        with self.pools.lock:
            return [
                TokenStatus(
                    name=name,
                    bytes_in_use=max(sum(each.bytes_in_use for each in tenant.accounts), 0),
                    bytes_swapped=sum(sum(each.swapped) for each in tenant.accounts),
                    device_seconds=seconds.get(name, 0),
                )
                for name, tenant in self.pools.ledger.tenants.items()
                if len(tenant.accounts) > 1 or tenant.estate.holdings
            ]
