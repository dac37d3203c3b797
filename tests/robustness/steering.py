"""A real server, on the CPU, whose programs wait for the test or find no memory."""

import contextlib
import os

from robustness.visiting import assert_empty
from servers import REPOSITORY, Server, eventually, search_path

MIB = 1 << 20
CAPACITY = 64 * MIB


class Gate:
    def __init__(self, path):
        self._path, self._pipe = path, None
        os.mkfifo(path)

    def _is_reached(self):
        with contextlib.suppress(OSError):  # nobody reads it yet
            self._pipe = os.open(self._path, os.O_WRONLY | os.O_NONBLOCK)
        return self._pipe is not None

    def await_arrival(self):
        """It holds the first to come, and no later one."""
        eventually(self._is_reached)
        self._path.unlink()

    def open(self):
        if self._path.exists():
            self._is_reached()
            self._path.unlink()
        if self._pipe is not None:
            os.close(self._pipe)
            self._pipe = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()


class SteeredServer(Server):
    """Its two devices share `CAPACITY`."""

    def __init__(self, folder):
        env = {"PYTHONPATH": search_path(REPOSITORY / "tests"), "FAULTS_FOLDER": folder}
        arguments = "--ffi", "robustness.faulty_device", "--cpu-devices", 2
        super().__init__(folder, *arguments, "--device-memory", "64MiB", platform="cpu", env=env)

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                assert_empty(self)
        finally:
            self.stop()

    def gate(self, name):
        """Holds up the program whose name ends so or, for "read", the reading of an array."""
        return Gate(self.folder / f"gate-{name}")

    @contextlib.contextmanager
    def out_of_memory(self, step, above=-1):
        """XLA refuses a step while arrays take more than `above`. Yields a count of attempts."""
        (attempts := self.folder / "attempts").write_text("")
        (marker := self.folder / f"limit-{step}").write_text(str(above))
        try:
            yield lambda: attempts.stat().st_size
        finally:
            marker.unlink()
