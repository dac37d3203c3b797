"""One client's session: takes its commands in order and owns all that they make."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from outboard_proto import framing
from outboard_proto.errors import Error, Internal, InvalidArgument, Unimplemented
from outboard_proto.v1.outboard_pb2 import Batch, Command, Hello
from outboard_proto.v1.status_pb2 import SessionStatus
from outboard_server.background import Background
from outboard_server.commands.devices import DeviceCommands
from outboard_server.commands.downloads import DownloadCommands
from outboard_server.commands.programs import ProgramCommands
from outboard_server.commands.uploads import UploadCommands
from outboard_server.eager import OpCommands
from outboard_server.replies import ReplyStream
from outboard_server.store import TensorStore
from outboard_server.usage import DeviceClock

if TYPE_CHECKING:
    from outboard_server.host import Host

_log = logging.getLogger(__name__)

MAX_NAME_LENGTH = 200

Handler = Callable[[Command, memoryview], None]


class Link(Protocol):
    """The connection to a client, whatever carries it."""

    transport: str

    def send(self, frame: bytes) -> None:
        """Called by one thread at a time. May block."""

    def end(self, error: Error | None) -> None:
        """Tell the client that its session is over, and why."""


class Session:
    """The stream's thread calls `receive`. Background threads take `lock` to touch the store.

    A handler reports a bad command through that command's results. An `Error` that escapes it
    means that the stream can no longer be trusted, and ends the session.
    """

    def __init__(self, id: str, hello: Hello, host: Host, link: Link) -> None:
        self.id = id
        self.hello = hello
        self.host = host
        self.backend = host.backend
        self.lock = threading.Lock()
        self.store = TensorStore()
        self.replies = ReplyStream(link.send)
        self.background = Background(self.backend.isolate_thread, self._catch_up, self.fault)
        self.clock = DeviceClock(self.backend, self.background)
        self.executions = 0
        self.closed = False
        self._link = link
        self._unreported_commands = self._unreported_bytes = 0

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

    def receive(self, frame: bytes) -> None:
        batch, data = framing.decode(Batch, frame)
        replies = self.replies
        if batch.sequence != replies.acknowledged and batch.HasField("sequence"):
            raise InvalidArgument(
                f"a batch has sequence {batch.sequence}, but {replies.acknowledged} commands "
                "came before it"
            )
        for command, piece in framing.with_data(batch.commands, data):
            handler = self._handlers.get(command.WhichOneof("kind"))
            if handler is None:
                raise Unimplemented("this server does not know one of the commands; upgrade it")
            with self.lock:
                if self.closed:
                    return
                if released := command.release[:]:
                    self._release(released)
                handler(command, piece)
            replies.acknowledged += 1
        self._unreported_commands += len(batch.commands)
        self._unreported_bytes += len(data)
        if (
            self._unreported_commands >= framing.ACKNOWLEDGE_COMMANDS
            or self._unreported_bytes >= framing.ACKNOWLEDGE_BYTES
        ):
            self._unreported_commands = self._unreported_bytes = 0
            replies.report_progress()
        self._catch_up()

    def _catch_up(self) -> None:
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

    def fault(self, fault: Exception) -> None:
        """End the session because of a bug in the server."""
        _log.error("session %s failed", self.id, exc_info=fault)
        self._link.end(Internal(f"the server failed: {fault!r}"))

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
            transport=self._link.transport,
            bytes_in_use=self.store.device_bytes,
            tensors=len(self.store),
            executions=self.executions,
            device_seconds=self.clock.seconds,
        )
