"""Decides whose compile may begin, so that nobody takes every helper. It does no I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

MAX_COMPILES = 32
# Two, since a partition rule may itself compile while its own compile waits for it.
ALWAYS_PER_SESSION = 2


@dataclass(eq=False)
class Claim:
    token: str
    session: Hashable
    is_granted: bool = False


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
        self._waiting: list[Claim] = []
        self._tokens = Counter[str]()
        self._sessions = Counter[tuple[str, Hashable]]()

    def add(self, claim: Claim) -> None:
        self._waiting.append(claim)
        self._grant()

    def remove(self, claim: Claim) -> None:
        """Whether it was granted or still waits."""
        if claim.is_granted:
            self._tokens -= Counter([claim.token])
            self._sessions -= Counter([(claim.token, claim.session)])
            self._grant()
        else:
            self._waiting.remove(claim)

    def _running(self, claim: Claim) -> tuple[int, int]:
        return self._tokens[claim.token], self._sessions[claim.token, claim.session]

    def _may_begin(self, claim: Claim, busy: int) -> bool:
        of_token, of_session = self._running(claim)
        return of_token < self._total - busy and (
            of_session < ALWAYS_PER_SESSION or busy < self._cores
        )

    def _grant(self) -> None:
        while True:
            busy = self._tokens.total()
            if not (ready := [claim for claim in self._waiting if self._may_begin(claim, busy)]):
                return
            claim = min(ready, key=self._running)
            self._waiting.remove(claim)
            claim.is_granted = True
            self._tokens[claim.token] += 1
            self._sessions[claim.token, claim.session] += 1
