"""Signals as something to `select` on, whichever thread they reach."""

from __future__ import annotations

import signal
import socket
from collections.abc import Iterable

STOP = (signal.SIGINT, signal.SIGTERM)


class Signals:
    """One for each process, made on its main thread."""

    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno())
        self._numbers = list(numbers)
        for number in self._numbers:
            signal.signal(number, lambda *_: None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        """From now on the signals do nothing, so that the process can finish stopping."""
        signal.set_wakeup_fd(-1)
        self._reader.close()
        self._writer.close()

    def fileno(self) -> int:
        return self._reader.fileno()

    def take_stops(self) -> int:
        """How many of the signals since the last call ask to stop. Blocks until there is any."""
        return sum(number in STOP for number in self._reader.recv(4096))

    def close(self) -> None:
        """Give the signals their default effects."""
        for number in self._numbers:
            signal.signal(number, signal.SIG_DFL)
        self.__exit__()
