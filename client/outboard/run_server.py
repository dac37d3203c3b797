"""The server of `outboard run`, which takes on the settings of the program as its JAX starts.

XLA reads them only once, and a script often sets them after the server has started. So each process
sends its own to `outboard run`, which restarts the server at the same address if nothing is on it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from outboard import runtime_settings
from outboard.embedded import EmbeddedServer
from outboard.runtime_settings import RuntimeSettings
from outboard.wire.endpoint import ADDRESS_VARIABLE
from outboard_proto import addresses, errors

_SOCKET_VARIABLE = "OUTBOARD_RUN_SOCKET"


@contextlib.contextmanager
def configured(address: str, wanted: RuntimeSettings) -> Iterator[RuntimeSettings | None]:
    """Yields the settings that the server has now, or None if it is not `outboard run`'s.

    Open the session inside: until then no other process can have the server restarted.
    """
    with socket.socket(socket.AF_UNIX) as control:
        reply = {}
        if path := os.environ.get(_SOCKET_VARIABLE):
            with contextlib.suppress(OSError, ValueError):  # connecting says what has gone
                control.connect(path)
                _send(control, {"address": address, "settings": dataclasses.asdict(wanted)})
                with control.makefile() as lines:
                    reply = json.loads(lines.readline())
        if "error" in reply:
            raise errors.FailedPrecondition(reply["error"])
        try:
            yield RuntimeSettings(**reply) if reply else None
        finally:
            with contextlib.suppress(OSError):
                control.shutdown(socket.SHUT_RDWR)  # a forked child may hold it open too


class RunServer:
    """The command's own flags win over the program's settings."""

    def __init__(self, platform: str | None, cpu_devices: int | None) -> None:
        self._arguments = ["--platform", platform] if platform else []
        self._cpu_devices = cpu_devices
        self._lock = threading.Lock()  # held while the server is replaced or stopped

    @contextlib.contextmanager
    def running(self) -> Iterator[dict[str, str]]:
        """Yields the variables that lead a program to the server."""
        with (
            tempfile.TemporaryDirectory(prefix="outboard-", ignore_cleanup_errors=True) as folder,
            socket.socket(socket.AF_UNIX) as listener,
        ):
            if not {"OUTBOARD_CREDENTIALS_DIR", "OUTBOARD_STATE_DIR"} & set(os.environ):
                self._arguments += ["--credentials-dir", folder]  # so that the token lasts
            self._start(runtime_settings.read(os.environ, {}))
            try:
                self._address = addresses.parse(self._server.address)
                self._arguments += ["--listen", str(self._address)]
                path = str(Path(folder, "control"))
                with contextlib.suppress(OSError):  # too long a path; programs then get a warning
                    listener.bind(path)
                    listener.listen(socket.SOMAXCONN)
                    threading.Thread(target=self._listen, args=[listener], daemon=True).start()
                yield {ADDRESS_VARIABLE: self._server.address, _SOCKET_VARIABLE: path}
            finally:
                self._lock.acquire()  # for good
                self._server.stop()

    def _start(self, settings: RuntimeSettings) -> None:
        count = self._cpu_devices or settings.cpu_devices
        arguments = self._arguments + (["--cpu-devices", str(count)] if count else [])
        self._server = EmbeddedServer(arguments, settings.applied_to(os.environ))
        self._settings = settings

    def _listen(self, listener: socket.socket) -> None:
        """Serves one process at a time."""
        with contextlib.suppress(OSError):
            while True:
                control, _ = listener.accept()
                with control, control.makefile() as lines, contextlib.suppress(OSError, ValueError):
                    request = json.loads(lines.readline())
                    if request["address"] == self._address.with_secret():
                        _send(control, self._adopt(RuntimeSettings(**request["settings"])))
                        lines.read()

    def _adopt(self, wanted: RuntimeSettings) -> dict[str, object]:
        with self._lock:
            before = self._settings
            if self._cpu_devices:
                wanted = dataclasses.replace(wanted, cpu_devices=before.cpu_devices)
            if wanted != before and self._is_empty():
                self._server.stop()
                try:
                    self._start(wanted)
                except errors.Error as error:
                    with contextlib.suppress(errors.Error):  # for the program's other processes
                        self._start(before)
                    return {"error": f"with this program's settings, {error}"}
            return dataclasses.asdict(self._settings)

    def _is_empty(self) -> bool:
        """Whether a restart loses nothing: no session, and nothing that one left for the next."""
        from outboard.wire.channel import Channel  # most programs never need gRPC in this process
        from outboard_proto.v1.status_pb2 import ServerStatus, StatusRequest

        try:
            with contextlib.closing(Channel(self._address)) as channel:
                status = channel.call("Status", StatusRequest(), ServerStatus)
        except errors.Error:
            return False
        return not (status.sessions or status.bytes_in_use or status.bytes_swapped)


def _send(control: socket.socket, message: dict[str, object]) -> None:
    control.sendall(json.dumps(message).encode() + b"\n")
