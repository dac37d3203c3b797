"""The service grpc.health.v1.Health.

grpcio-health-checking gives the messages, but its servicers cannot serve callers who show no token.
One holds a session's worker until a call's request has come, and remembers every name that was ever
watched. The other lets one watcher who does not read hold up every change of status. Both also need
a status pushed to them, where ours is probed only when somebody asks.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import (  # type: ignore[import-untyped, unused-ignore]
    DESCRIPTOR,
    HealthCheckRequest,
    HealthCheckResponse,
)

from outboard_proto import rpc
from outboard_proto.errors import Error, InvalidArgument, NotFound
from outboard_server.monitoring.health import Health
from outboard_server.monitoring.limiter import REQUEST_SECONDS, ConcurrencyLimiter
from outboard_server.transport.grpc_connection import GrpcConnection
from outboard_server.transport.small_requests import decode_small

SERVICE: str = DESCRIPTOR.services_by_name["Health"].full_name
MAX_UNHEARD = 32
"""Calls whose request has yet to come. gRPC lets each be as large as a session's frame."""
MAX_CHECKS = 512
MAX_WATCHES = 64
WATCH_SECONDS = 10
"""Between probes, while anybody watches."""

_LIVENESS = "liveness"
_NAMES = ("", rpc.SERVICE, "readiness", _LIVENESS)


class HealthService:
    def __init__(self, health: Health, loop: asyncio.AbstractEventLoop) -> None:
        self._health, self._loop = health, loop
        self._unheard = ConcurrencyLimiter(MAX_UNHEARD)
        self._checks = ConcurrencyLimiter(MAX_CHECKS)
        self._watches = ConcurrencyLimiter(MAX_WATCHES)
        self._tasks: set[asyncio.Task[None]] = set()

    def handlers(self) -> grpc.GenericRpcHandler:
        methods = {"Check": self._handler(self._check), "Watch": self._handler(self._watch)}
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def _handler(self, answer: Callable[[_Call, str], Awaitable[None]]) -> Any:
        def handle(_: object, context: grpc.ServicerContext, respond: Any) -> None:
            self._loop.call_soon_threadsafe(begin, _Call(context, respond, self._loop))

        def begin(call: _Call) -> None:
            self._tasks.add(task := self._loop.create_task(serve(call)))
            task.add_done_callback(self._tasks.discard)
            call.when_over(lambda: call.on_loop(task.cancel))

        async def serve(call: _Call) -> None:
            try:
                async with self._unheard.slot(REQUEST_SECONDS):
                    name = await call.service_name()
                await answer(call, name)
                call.end(None, closes_session=False)
            except Error as error:
                call.end(error, closes_session=False)
            except TimeoutError:
                call.drop()

        handle.experimental_non_blocking = True  # type: ignore[attr-defined]
        return grpc.stream_stream_rpc_method_handler(handle)

    async def _check(self, call: _Call, name: str) -> None:
        if name not in _NAMES:
            raise NotFound(f"the services are {', '.join(map(repr, _NAMES))}")
        async with self._checks.slot(REQUEST_SECONDS):
            await call.tell(await self._status(name))

    async def _watch(self, call: _Call, name: str) -> None:
        async with self._watches.slot(None):
            told = None
            while True:
                if told != (told := await self._status(name)):
                    await call.tell(told)
                else:
                    await self._health.change(WATCH_SECONDS)

    async def _status(self, name: str) -> Any:
        if name not in _NAMES:
            return HealthCheckResponse.SERVICE_UNKNOWN
        state = await self._health.state()
        is_good = state.is_alive if name == _LIVENESS else state.is_ready
        return HealthCheckResponse.SERVING if is_good else HealthCheckResponse.NOT_SERVING


class _Call(GrpcConnection):
    """A connection that a coroutine waits for, in place of a thread."""

    def __init__(
        self, context: grpc.ServicerContext, respond: Any, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._loop = loop
        self._has_request, self._has_told = asyncio.Event(), asyncio.Event()
        super().__init__(context, respond)

    def on_loop(self, step: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(step)

    async def service_name(self) -> str:
        with contextlib.suppress(TimeoutError):
            return _service_name(self.receive(timeout=0))
        await self._has_request.wait()
        return _service_name(self._received.get_nowait())

    async def tell(self, status: Any) -> None:
        self._has_told.clear()
        self.send(HealthCheckResponse(status=status).SerializeToString())
        await self._has_told.wait()

    def _on_received(self, event: Any) -> object:
        outcome = super()._on_received(event)
        self.on_loop(self._has_request.set)
        return outcome

    def _on_sent(self, event: Any) -> object:
        outcome = super()._on_sent(event)
        self.on_loop(self._has_told.set)
        return outcome


def _service_name(request: bytes | None) -> str:
    if request is None:
        raise InvalidArgument("the call has no request")
    return str(decode_small(HealthCheckRequest, request).service)
