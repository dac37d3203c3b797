"""XLA's own profiler, which sees the whole process."""

from __future__ import annotations

import time

from outboard_server.xla import private
from outboard_server.xla.errors import translating


class Profile:
    """It begins when it is made. XLA refuses a second while one is running."""

    def __init__(self) -> None:
        options = private.ProfileOptions()
        options.python_tracer_level = 0  # it would slow every session, to show the server's code
        with translating():
            self.started = time.perf_counter()
            self._session = private.ProfilerSession(options)

    def stop(self) -> bytes:
        """A serialized XSpace."""
        with translating():
            return bytes(self._session.stop())
