"""Program order among commands that the tensor store would start in any order. No I/O, no locks."""

from __future__ import annotations

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from outboard_proto import errors
from outboard_proto.errors import Error, ResourceExhausted
from outboard_proto.v1.tensor_pb2 import Failure
from outboard_server.agenda import Agenda
from outboard_server.store import as_failure

MAX_FAILURES = 256
MAX_WAITING_SYNCS = 4096


@dataclass(eq=False, slots=True)
class Turn:
    keys: Sequence[Hashable]
    begin: Callable[[], None]
    behind: int = 0
    """In how many queues it is not yet the first."""
    over: bool = False


class Turns:
    """A queue for each key. A turn begins when it is the first in all of its queues."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, OrderedDict[Turn, None]] = {}
        self._due = Agenda(_begin)

    def join(self, turn: Turn) -> None:
        for key in turn.keys:
            if (queue := self._queues.get(key)) is None:
                queue = self._queues[key] = OrderedDict()
            turn.behind += bool(queue)
            queue[turn] = None
        if not turn.behind:
            self._due.append(turn)
            self._due.run()

    def after(self, key: Hashable, step: Callable[[], None]) -> None:
        """Take a turn that is over as soon as `step` is."""

        def begin() -> None:
            step()
            self.leave(turn)

        turn = Turn([key], begin)
        self.join(turn)

    def leave(self, turn: Turn) -> None:
        """End a turn, or give it up before it has begun."""
        if turn.over:
            return
        turn.over = True
        for key in turn.keys:
            queue = self._queues[key]
            was_first = next(iter(queue)) is turn
            del queue[turn]
            if not queue:
                del self._queues[key]
            elif was_first:
                following = next(iter(queue))
                following.behind -= 1
                if not following.behind:
                    self._due.append(following)
        self._due.run()

    def clear(self) -> None:
        self._queues.clear()


def _begin(turn: Turn) -> None:
    if not turn.over:
        turn.begin()


class Effects:
    """The commands that matter even if nobody reads an output, and how they ended."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._underway: OrderedDict[int, None] = OrderedDict()
        self._waiting: deque[tuple[int, Callable[[], None]]] = deque()
        self._failures: dict[int, Failure] = {}

    def begin(self) -> int:
        number = next(self._numbers)
        self._underway[number] = None
        return number

    def end(self, number: int) -> None:
        del self._underway[number]
        self._notify()

    def after_earlier(self, then: Callable[[], None]) -> None:
        if len(self._waiting) >= MAX_WAITING_SYNCS:
            raise ResourceExhausted(f"{MAX_WAITING_SYNCS} syncs are already waiting")
        self._waiting.append((next(self._numbers), then))
        self._notify()

    def report(self, command: int, error: Error) -> None:
        failure = self._failures.setdefault(as_failure(error).serial, errors.to_wire(error))
        failure.command = max(failure.command, command)
        if len(self._failures) > MAX_FAILURES:
            del self._failures[next(iter(self._failures))]

    def take_failures(self) -> list[Failure]:
        """Those since the last call."""
        failures, self._failures = self._failures, {}
        return list(failures.values())

    def clear(self) -> None:
        self._waiting.clear()

    def _notify(self) -> None:
        while self._waiting and next(iter(self._underway), 1 << 63) > self._waiting[0][0]:
            self._waiting.popleft()[1]()
