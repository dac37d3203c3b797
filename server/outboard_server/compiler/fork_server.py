"""The process that forks compile workers, and ends them all when the server ends.

It has imported JAX and opened nothing, so a worker is ready in milliseconds. The server itself
cannot fork, once gRPC and XLA have their threads.

multiprocessing's fork server cannot serve here. It starts as a new interpreter and imports JAX
again, which doubles the CPU time of a start and takes 60 MiB more, where this one is a fork that
shares the server's pages. It also leaves its children running when the server is killed.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import os
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from outboard_server.compiler import worker_process

_NUMBER = struct.Struct("i")
_START = 0  # any other request is the id of a worker that has ended, and asks for its status
_PR_SET_PDEATHSIG, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4
_KEPT_FREE_BYTES = 256 << 20
_SPAWNED = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from outboard_server.compiler.fork_server import serve; serve(int(sys.argv[1]))"
)

_forked: list[ForkServer] = []


def start_fork_server() -> None:
    """Make the next Compiler's fork server from this process, which saves importing JAX again.

    Call it before the process reads a secret, opens a platform or starts gRPC.
    """
    if sys.platform != "linux":  # elsewhere, system libraries do not survive a fork
        return
    ours, theirs = socket.socketpair()
    with theirs:
        with warnings.catch_warnings():
            # The only other threads are BLAS's, which it stops for a fork.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            _run_and_exit(lambda: serve(theirs.fileno()))
    _forked.append(ForkServer(ours, lambda: os.waitpid(pid, 0)))


def open_fork_server() -> ForkServer:
    if _forked:
        return _forked.pop()
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", _SPAWNED, str(theirs.fileno()), *sys.path],
            env=environment(),
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            process_group=0,  # Ctrl-C is for the server
        )

    def end() -> None:
        process.kill()  # it may still be importing
        process.wait()

    return ForkServer(ours, end)


def environment() -> dict[str, str]:
    """The server's, without its address and token."""
    return {name: value for name, value in os.environ.items() if not name.startswith("OUTBOARD_")}


class ForkServer:
    """The server's end. Thread-safe. Raises OSError once the fork server has gone."""

    def __init__(self, control: socket.socket, end: Callable[[], object]) -> None:
        self._control = control
        self._end = end
        self._lock = threading.Lock()
        atexit.register(self.close)  # for a server that fails to start

    def start(self, channel: int, output: int) -> int:
        """Start a worker on these two descriptors, and return its process id."""
        if (pid := self._ask(_START, [channel, output])) < 0:
            raise BlockingIOError(-pid, os.strerror(-pid))
        return pid

    def reap(self, pid: int) -> int:
        """The exit code of a worker that has ended. Until now, its id cannot be reused."""
        return self._ask(pid, [])

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._lock:
            if self._control.fileno() >= 0:
                self._control.close()
                self._end()

    def _ask(self, request: int, descriptors: list[int]) -> int:
        with self._lock:
            socket.send_fds(self._control, [_NUMBER.pack(request)], descriptors)
            if not (answer := self._control.recv(_NUMBER.size)):
                raise ConnectionResetError("the process that starts compile workers has ended")
        return int(_NUMBER.unpack(answer)[0])


def serve(descriptor: int) -> None:
    """Be the fork server, until the server's end of this socket closes."""
    os.setpgid(0, 0)
    try:
        _leave_server(descriptor)
        control = socket.socket(fileno=descriptor)
        while True:
            request, descriptors, _, _ = socket.recv_fds(control, _NUMBER.size, 2)
            if not request:
                return
            if (pid := _NUMBER.unpack(request)[0]) == _START:
                answer = _start_worker(control, *descriptors)
            else:
                answer = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            control.sendall(_NUMBER.pack(answer))
    except ConnectionError:
        pass
    finally:
        os.killpg(0, signal.SIGKILL)


def _leave_server(descriptor: int) -> None:
    """Let go of all that a fork or a spawn passed on."""
    gc.freeze()  # so that no object closes its descriptor again, and no shared page is copied
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    with Path(os.devnull).open("r+b") as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(nothing.fileno(), 1)
    inherited = [int(path.name) for path in Path("/dev/fd").iterdir()]
    os.closerange(3, descriptor)
    os.closerange(descriptor + 1, max(inherited) + 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _start_worker(control: socket.socket, channel: int, output: int) -> int:
    """Returns its process id, or an error's number, negated."""
    try:
        if (pid := os.fork()) == 0:
            control.close()
            _run_and_exit(lambda: _be_worker(channel, output))
    except OSError as error:
        return -(error.errno or 1)
    finally:
        os.close(channel)
        os.close(output)
    return pid


def _be_worker(channel: int, output: int) -> None:
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.set_inheritable(channel, False)
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # if the fork server is killed
        if hasattr(libc, "mallopt"):  # XLA copies constants often, and fresh pages cost the most
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
        with contextlib.suppress(OSError):  # the kernel takes a worker before it takes the server
            Path("/proc/self/oom_score_adj").write_text("1000")
    worker_process.serve(socket.socket(fileno=channel))


def _run_and_exit(main: Callable[[], None]) -> NoReturn:
    """A forked child must never return into its parent's code."""
    try:
        main()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
