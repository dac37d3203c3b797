"""Sending a large upload from the caller's own memory, with no copy.

Such an upload must wait for the server anyway, and all but its tail is acknowledged before `send`
returns. If `send` raises instead, the memory may be freed while frames still point into it. The
upload can then never be completed, so those frames carry zeros.
"""

from __future__ import annotations

import threading

from outboard_proto.framing import CHUNK_BYTES, Parts


class ZeroCopySend:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_over = False

    def end(self) -> None:
        """Waits for no socket, since the kernel survives an address that has gone."""
        with self.lock:
            self.is_over = True


class ZeroCopyChunk(Parts):
    def __init__(self, message: bytes, data: memoryview, zero_copy: ZeroCopySend) -> None:
        super().__init__(message, data)
        self._zero_copy = zero_copy
        self.guard = zero_copy.lock

    def read(self) -> memoryview:
        return memoryview(bytes(CHUNK_BYTES)) if self._zero_copy.is_over else super().read()
