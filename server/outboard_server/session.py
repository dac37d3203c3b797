"""One client's session: takes its commands in order and owns all that they make."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from outboard_proto.errors import Unimplemented
from outboard_proto.v1.memory_pb2 import Credit
from outboard_proto.v1.outboard_pb2 import Command, Hello
from outboard_proto.v1.status_pb2 import SessionStatus
from outboard_server.background import Background
from outboard_server.commands.devices import DeviceCommands
from outboard_server.commands.downloads import DownloadCommands
from outboard_server.commands.programs import ProgramCommands
from outboard_server.commands.uploads import UploadCommands
from outboard_server.eager import OpCommands
from outboard_server.replies import ReplyStream
from outboard_server.rights import Token
from outboard_server.store import TensorStore
from outboard_server.usage import DeviceClock

if TYPE_CHECKING:
    from outboard_server.host import Host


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
        self.backend = host.backend
        self.lock = threading.Lock()
        self.store = TensorStore()
        self.replies = replies
        self.background = Background(self.backend.isolate_thread, self.catch_up, on_fault)
        self.clock = DeviceClock(self.backend, self.background)
        self.executions = 0
        self.closed = False
        self.is_lost = False
        """Whether it is waiting for its client to come back."""

        self.uploads = UploadCommands(self)
        self.downloads = DownloadCommands(self)
        self.programs = ProgramCommands(self)
        self.ops = OpCommands(self)
        self._handlers: dict[str | None, Handler] = {
            "nothing": lambda command, data: None,
            **self.uploads.handlers,
            **self.downloads.handlers,
            **self.programs.handlers,
            **self.ops.handlers,
            **DeviceCommands(self).handlers,
        }

    def first_credit(self) -> Credit:
        return Credit()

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
        self.clock.check()
        self.replies.flush()
        self.store.trifles.clear()
        self.backend.free_host_memory()

    def _release(self, ids: list[int]) -> None:
        self.uploads.release(ids)
        self.programs.release(ids)
        self.ops.release(ids)
        self.store.release(ids)

    def interrupt(self) -> None:
        """The client has gone: unblock whatever waits for it. Never blocks."""
        self.closed = True
        self.replies.close()
        self.programs.callbacks.close()
        self.background.close()

    def close(self) -> None:
        self.interrupt()
        with self.lock:
            self.uploads.clear()
            self.programs.clear()
            self.ops.clear()
            self.store.clear()
        self.backend.free_host_memory()

    def status(self) -> SessionStatus:
        return SessionStatus(
            id=self.id,
            name=self.hello.name[:MAX_NAME_LENGTH],
            token=self.token.name,
            is_lost=self.is_lost,
            bytes_in_use=self.store.device_bytes,
            tensors=len(self.store),
            executions=self.executions,
            device_seconds=self.clock.seconds,
        )
