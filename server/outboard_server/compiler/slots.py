"""Decides whose compile may begin, so that nobody takes every worker. It does no I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field

MAX_COMPILES = 32
# Two, since a partition rule may itself compile while its own compile waits for it.
ALWAYS_PER_SESSION = 2


@dataclass(eq=False)
class SlotRequest:
    token: str
    session: Hashable
    granted: Future[None] = field(default_factory=Future)


class Slots:
    """A compile begins when both of these hold:

    - Its token has fewer compiles running than there are free slots. So one token gets half of
      them at most, the next one half of the rest, and so on.
    - Its session has fewer than two running, or a core is idle.

    Those that wait are served by the fewest running in their token and session, then in order.
    """

    def __init__(self, cores: int, total: int = MAX_COMPILES) -> None:
        self._cores = cores
        self._total = total
        self._waiting: list[SlotRequest] = []
        self._tokens = Counter[str]()
        self._sessions = Counter[tuple[str, Hashable]]()

    def add(self, request: SlotRequest) -> None:
        self._waiting.append(request)
        self._grant()

    def remove(self, request: SlotRequest) -> None:
        """Whether it was granted or still waits."""
        if request.granted.done():
            self._tokens -= Counter([request.token])
            self._sessions -= Counter([(request.token, request.session)])
            self._grant()
        else:
            self._waiting.remove(request)

    def _running(self, request: SlotRequest) -> tuple[int, int]:
        return self._tokens[request.token], self._sessions[request.token, request.session]

    def _may_begin(self, request: SlotRequest, busy: int) -> bool:
        of_token, of_session = self._running(request)
        return of_token < self._total - busy and (
            of_session < ALWAYS_PER_SESSION or busy < self._cores
        )

    def _grant(self) -> None:
        while True:
            busy = self._tokens.total()
            ready = [request for request in self._waiting if self._may_begin(request, busy)]
            if not ready:
                return
            request = min(ready, key=self._running)
            self._waiting.remove(request)
            request.granted.set_result(None)
            self._tokens[request.token] += 1
            self._sessions[request.token, request.session] += 1
