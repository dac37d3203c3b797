"""Who takes a reply. The thread that reads the stream calls them, so they must not block."""

from __future__ import annotations

from queue import SimpleQueue

import numpy as np

from outboard_proto.errors import Error
from outboard_proto.v1.outboard_pb2 import Reply

_NO_DATA = memoryview(bytearray())


class Receiver:
    """Gets `finish` or `fail`, once. This base keeps the reply's data in `data`."""

    data = _NO_DATA
    holds_window = False
    """Whether later commands count as unacknowledged until this one has its reply."""

    def room(self, reply: Reply, size: int) -> memoryview:
        """Where the reply's data goes. Called only if it has any."""
        self.data = np.empty(size, np.uint8).data
        return self.data

    def finish(self, reply: Reply) -> None:
        raise NotImplementedError

    def fail(self, error: Error) -> None:
        raise NotImplementedError


class Answer(Receiver):
    """A reply that one thread waits for. Ctrl-C interrupts the wait and harms nothing."""

    def __init__(self) -> None:
        self._outcome: SimpleQueue[Reply | Error] = SimpleQueue()

    def finish(self, reply: Reply) -> None:
        self._outcome.put(reply)

    def fail(self, error: Error) -> None:
        self._outcome.put(error)

    def wait(self) -> Reply:
        outcome = self._outcome.get()
        if isinstance(outcome, Error):
            raise type(outcome)(*outcome.args)
        return outcome
