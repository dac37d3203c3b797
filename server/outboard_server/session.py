"""One client's session: takes its commands in order and owns all that they make."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING

from outboard_proto.errors import Cancelled, Unimplemented
from outboard_proto.v1.memory_pb2 import Credit
from outboard_proto.v1.outboard_pb2 import Command, Hello
from outboard_proto.v1.status_pb2 import SessionStatus
from outboard_server.access.rights import Token
from outboard_server.background import Background
from outboard_server.commands.credit import CreditCommands
from outboard_server.commands.devices import DeviceCommands
from outboard_server.commands.downloads import DownloadCommands
from outboard_server.commands.programs import ProgramCommands
from outboard_server.commands.recordings import RecordingCommands
from outboard_server.commands.uploads import UploadCommands
from outboard_server.eager import OpCommands
from outboard_server.launcher import Launcher
from outboard_server.memory.space import Space
from outboard_server.monitoring.activity import Activity
from outboard_server.transport.replies import ReplyStream

if TYPE_CHECKING:
    from outboard_server.host import Host
    from outboard_server.xla.backend import Backend


MAX_NAME_LENGTH = 200

Handler = Callable[[Command, memoryview], None]


class Session:
    """The stream's thread calls `take`. Background threads take `lock` to touch the store.

    A handler reports a bad command through that command's results. An `Error` that escapes it
    means that the stream can no longer be trusted, and ends the session.
    """

    def __init__(
        self,
        id: str,
        hello: Hello,
        token: Token,
        host: Host,
        replies: ReplyStream,
        on_fault: Callable[[Exception], None],
    ) -> None:
        self.id = id
        self.hello = hello
        self.token = token
        self.host = host
        self.backend: Backend = host.backend
        self.lock = threading.Lock()
        self.space = Space(self)
        self.store = self.space.store
        self.replies = replies
        self.background = Background(self.backend.isolate_thread, self.catch_up, on_fault)
        self.activity = Activity(host.meters)
        self.launcher = Launcher(self)
        self._active_at = time.monotonic()
        self._executions_seen = 0
        self.closed = False
        self.ended: Future[None] = Future()

        self.uploads = UploadCommands(self)
        self.downloads = DownloadCommands(self)
        self.programs = ProgramCommands(self)
        self.ops = OpCommands(self)
        self._credit = CreditCommands(self)
        self._recordings = RecordingCommands(self)
        self._handlers: dict[str | None, Handler] = {
            "nothing": lambda command, data: None,
            **self.uploads.handlers,
            **self.downloads.handlers,
            **self.programs.handlers,
            **self.ops.handlers,
            **self._credit.handlers,
            **self._recordings.handlers,
            **DeviceCommands(self).handlers,
        }

    def first_credit(self) -> Credit:
        return self._credit.first()

    @property
    def executions(self) -> int:
        return self.launcher.executions

    @property
    def is_lost(self) -> bool:
        """Whether it is waiting for its client to come back."""
        return self.space.resident.is_lost

    @is_lost.setter
    def is_lost(self, value: bool) -> None:
        self.space.resident.is_lost = value

    def take(self, command: Command, data: memoryview) -> None:
        """May block for long: until the device is free, or has room, or has run a program."""
        handler = self._handlers.get(command.WhichOneof("kind"))
        if handler is None:
            raise Unimplemented("this server does not know one of the commands; upgrade it")
        with self.lock:
            if self.closed:
                return
            if released := command.release[:]:
                self._release(released)
            handler(command, data)

    def catch_up(self) -> None:
        """What any thread does when it has run out of work for now."""
        self.replies.flush()
        self._active_at = time.monotonic()
        if self._executions_seen != self.launcher.executions:
            self._executions_seen = self.launcher.executions
            self.space.resident.last_used = self._active_at
        self.store.trifles.clear()
        self.backend.free_host_memory()

    def flush_soon(self) -> None:
        """Have another thread send the replies, since sending may block."""
        if self.replies.has_news:
            self.background.submit(self.replies.flush, "replies")

    def later(self, step: Callable[[], None], lane: Hashable = None) -> None:
        """Take a step in the background, under the lock, unless the session has ended by then."""

        def task() -> None:
            with self.lock:
                if not self.closed:
                    step()

        self.background.submit(task, lane)

    @contextlib.contextmanager
    def unlocked(self) -> Iterator[None]:
        """For a holder of the lock that must wait. The session may have ended when it returns."""
        self.flush_soon()
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()
        self.check_open()

    def check_open(self) -> None:
        if self.closed:
            raise Cancelled("the session has ended")

    def _release(self, ids: list[int]) -> None:
        self.uploads.release(ids)
        self.programs.release(ids)
        self.ops.release(ids)
        self.store.release(ids)
        if self._recordings.open:
            self._recordings.release(ids)

    def interrupt(self) -> None:
        """The client has gone: unblock whatever waits for it. Never blocks."""
        self.closed = True
        with contextlib.suppress(InvalidStateError):  # it was interrupted before
            self.ended.set_result(None)
        self.replies.close()
        self.programs.callbacks.close()
        self.background.close()
        self.launcher.close()

    def close(self) -> None:
        self.interrupt()
        with self.lock:
            self.uploads.clear()
            self.programs.clear()
            self.ops.clear()
            self._recordings.clear()
            self.store.clear()
            self.space.close()
        self.backend.free_host_memory()

    def status(self) -> SessionStatus:
        account, resident, waits_for = self.space.account, self.space.resident, ""
        if self.host.dispatcher.is_waiting(self.launcher.party):
            waits_for = "device"
        elif any(claim.resident is resident for claim in self.host.pools.line.waiting[:]):
            waits_for = "memory"
        queued = len(resident.flights) + max(self.store.job_count, bool(waits_for))
        is_busy = resident.under_way or waits_for or self.background.is_busy or self.lock.locked()
        return SessionStatus(
            id=self.id,
            name=self.hello.name[:MAX_NAME_LENGTH],
            token=self.token.name,
            is_lost=self.is_lost,
            bytes_in_use=account.bytes_in_use,
            bytes_swapped=sum(account.swapped),
            quota=account.least_quota,
            tensors=len(self.store),
            executions=self.executions,
            device_seconds=self.launcher.seconds,
            queued=queued,
            waits_for=waits_for,
            idle_seconds=0 if is_busy else time.monotonic() - self._active_at,
        )
