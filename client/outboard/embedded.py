"""A private server, in a process of its own, that lives no longer than this one."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence

from outboard_proto import errors

_STOP_SECONDS = 10
# Settings of a server that others use, which a private one must not inherit.
_PUBLIC = {
    f"OUTBOARD_{name}"
    for name in ("ADDRESS_FILE", "ADVERTISE", "TLS", "TLS_CERT", "TLS_KEY", "TLS_CLIENT_CA")
}
_servers: weakref.WeakSet[EmbeddedServer] = weakref.WeakSet()


class EmbeddedServer:
    """The server writes its address to a socket, and exits when that socket closes."""

    def __init__(
        self, serve_arguments: Sequence[str] = (), variables: Mapping[str, str] = os.environ
    ) -> None:
        self._lifeline, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "outboard", "serve", "--listen", "127.0.0.1:0"]
        environment = {name: value for name, value in variables.items() if name not in _PUBLIC}
        with theirs:
            self._process = subprocess.Popen(
                [*command, "--lifeline", str(theirs.fileno()), *serve_arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the program
            )
        _servers.add(self)
        try:
            with self._lifeline.makefile() as lines:
                self.address = lines.readline().strip()
            if not self.address:
                raise errors.Unavailable("the embedded server did not start; it says why above")
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self._lifeline.close()
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def disown(self) -> None:
        """In a forked child, which must neither keep the server alive nor stop it."""
        self._lifeline.close()
        self._process.returncode = 0


def _disown_servers() -> None:
    for server in _servers:
        server.disown()


os.register_at_fork(after_in_child=_disown_servers)
