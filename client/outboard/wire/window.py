"""Bounds how far a client runs ahead of its server, in commands and in bytes.

Senders take tickets, which are running totals of cost. Acknowledging a ticket acknowledges every
earlier one, so a ticket that Ctrl-C kept from being sent is not lost to the window.
"""

from __future__ import annotations

import threading
import time
from collections import deque

from outboard.wire import observers
from outboard_proto.framing import ACKNOWLEDGE_BYTES, ACKNOWLEDGE_COMMANDS

WINDOW_BYTES = 64 << 20
COMMAND_BYTES = 16 << 10  # so at most 4096 commands
UNACKNOWLEDGED_COST = ACKNOWLEDGE_BYTES + ACKNOWLEDGE_COMMANDS * COMMAND_BYTES
"""The most that a server may have taken without saying so."""
# The end of an upload that outgrows the window, which alone is copied.
# It must exceed UNACKNOWLEDGED_COST.
TAIL_BYTES = 12 << 20


class Window:
    def __init__(self) -> None:
        self.issued = 0
        self.acknowledged = 0
        self._closed = False
        self._exempt = threading.local()
        self._sleepers: deque[threading.Lock] = deque()
        self._lock = threading.Lock()
        # (commands sent, ticket, id of a reply that must come first or 0)
        self._in_flight: deque[tuple[int, int, int]] = deque()
        self._held: set[int] = set()
        self._last_sent = 0

    def is_full(self, limit: int = WINDOW_BYTES) -> bool:
        return self.issued - self.acknowledged >= limit and not self._closed

    def ticket(
        self, commands: int, size: int = 0, wait: bool = True, limit: int = WINDOW_BYTES
    ) -> int:
        if wait and self.is_full(limit) and not self.is_exempt:
            self._wait_for_room(limit)
        self.issued += commands * COMMAND_BYTES + size
        return self.issued

    def exempt_thread(self) -> None:
        """For a thread that the server waits on: if it waited too, neither would move."""
        self._exempt.yes = True

    @property
    def is_exempt(self) -> bool:
        return hasattr(self._exempt, "yes")

    def sent(self, sequence: int, ticket: int) -> None:
        with self._lock:
            self._last_sent = max(ticket, self._last_sent)
            self._in_flight.append((sequence, self._last_sent, 0))

    def hold(self, sequence: int, id: int) -> None:
        """Acknowledge no later ticket until `let_go(id)`."""
        with self._lock:
            self._held.add(id)
            self._in_flight.append((sequence, self._last_sent, id))

    def let_go(self, id: int) -> None:
        self._held.discard(id)

    def acknowledge(self, sequence: int) -> None:
        in_flight = self._in_flight
        if not in_flight:
            return
        with self._lock:
            while in_flight and in_flight[0][0] <= sequence and in_flight[0][2] not in self._held:
                self.acknowledged = in_flight.popleft()[1]
        if self._sleepers:
            self._wake()

    def close(self) -> None:
        self._closed = True
        self._wake()

    def _wait_for_room(self, limit: int) -> None:
        started = time.perf_counter()
        # A lock for each wait: unlike a Condition, it needs no tidying after an interrupt.
        while self.is_full(limit):
            sleeper = threading.Lock()
            sleeper.acquire()
            self._sleepers.append(sleeper)
            if self.is_full(limit):
                sleeper.acquire()
        observers.waited("too far ahead of the server", started)

    def _wake(self) -> None:
        with self._lock:
            while self._sleepers:
                self._sleepers.popleft().release()
