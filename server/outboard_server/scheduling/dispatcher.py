"""Makes threads wait for their turns on the devices."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from queue import Empty, SimpleQueue
from typing import TypeAlias

from outboard_proto.errors import Cancelled
from outboard_server.scheduling.fair import FairQueue, Party, Turn

_POLL_SECONDS = 0.25  # to notice a turn that has become overdue

Turns: TypeAlias = list[tuple[FairQueue, Turn]]
"""One for each device of a program."""


class Dispatcher:
    """Thread-safe."""

    def __init__(self, device_ids: Iterable[int], runs_in_order: bool) -> None:
        self._queues = {id: FairQueue(runs_in_order) for id in device_ids}
        self._lock = threading.Lock()
        self._bells: dict[Turn, SimpleQueue[None]] = {}
        self._parties: set[Party] = set()
        self._past_seconds = defaultdict[str, float](float)

    def join(self, token: str, weight: float) -> Party:
        party = Party(token, weight)
        with self._lock:
            self._parties.add(party)
        return party

    def leave(self, party: Party) -> None:
        """Gives up all its turns. Its threads that wait for one raise `Cancelled`."""
        with self._lock:
            if party not in self._parties:
                return
            self._parties.remove(party)
            for queue in self._queues.values():
                queue.leave(party, time.perf_counter())
                self._admit(queue)
            self._past_seconds[party.token] += party.seconds
            for turn, bell in self._bells.items():
                if turn.party is party:
                    bell.put(None)

    def take(
        self,
        party: Party,
        device_ids: Sequence[int],
        expected: float,
        prepaid: float = 0,
        resumes: bool = False,
    ) -> Turns:
        """Blocks. The ids must ascend, so that two sharded programs cannot wait for each other."""
        turns = []
        for id in device_ids:
            queue, turn = self._queues[id], Turn(party, expected, prepaid, resumes)
            turns.append((queue, turn))
            prepaid = 0
            with self._lock:
                self._check(party)
                queue.request(turn, time.perf_counter())
                self._admit(queue)
                if turn.started is not None:
                    continue
                bell = self._bells[turn] = SimpleQueue()
            try:
                self._wait(queue, turn, bell)
            finally:
                with self._lock:
                    del self._bells[turn]
        return turns

    def finish(self, turns: Turns) -> None:
        with self._lock:
            for queue, turn in turns:
                queue.finish(turn, time.perf_counter())
                self._admit(queue)

    def is_waiting(self, party: Party) -> bool:
        with self._lock:
            return any(turn.party is party for turn in self._bells)

    def charge_running(self) -> None:
        with self._lock:
            for queue in self._queues.values():
                queue.charge_running(time.perf_counter())

    def seconds_by_token(self) -> dict[str, float]:
        with self._lock:
            seconds = self._past_seconds.copy()
            for party in self._parties:
                seconds[party.token] += party.seconds
        return dict(seconds)

    def _wait(self, queue: FairQueue, turn: Turn, bell: SimpleQueue[None]) -> None:
        while turn.started is None:
            held_until = queue.held_until
            timeout = _POLL_SECONDS if held_until is None else held_until - time.perf_counter()
            with contextlib.suppress(Empty):
                bell.get(timeout=max(timeout, 0))
            if turn.started is None:
                with self._lock:
                    self._check(turn.party)
                    self._admit(queue, is_timer=True)

    def _admit(self, queue: FairQueue, is_timer: bool = False) -> None:
        if not queue.waiting:
            return
        to_wake = queue.admit(time.perf_counter())
        if queue.held_until is not None and not is_timer:
            to_wake.append(queue.waiting[0])  # to keep the time
        for turn in to_wake:
            if bell := self._bells.get(turn):
                bell.put(None)

    def _check(self, party: Party) -> None:
        if party not in self._parties:
            raise Cancelled("the session has ended")
