"""Whose program one device runs next. No I/O, no locks and no clock: callers pass the time.

Each token has a virtual time, which is its device time over its weight, and each session has one
within its token. The waiting turn with the least goes first. A program cannot be stopped, so few
are let onto the device at once:

- Any turn may start while less than `HORIZON` of work is there, and a brief one beside any.
- A second long one may queue behind the first, so that the device does not idle between them. The
  CPU would run both at once, so there it may only if no other session is involved.
- A turn that runs far longer than expected is overdue, and holds up nobody but its own session.
"""

from __future__ import annotations

from dataclasses import dataclass, field

BRIEF = 1e-3
HORIZON = 1e-3
SOLO_HORIZON = 10e-3
MAX_DEPTH = 8
"""Unfinished turns of one session."""
HEAD_START = 0.05
"""The device time that an absent token or session can save up."""
MIN_PATIENCE, MAX_PATIENCE = 0.5, 10.0
# A session that comes straight back after each turn keeps its place for this long. Without that,
# it could never have two turns in a row, whatever its weight.
MAX_HOLD, HOLD_SHARE = 2e-3, 1 / 8


@dataclass(eq=False, slots=True)
class Party:
    """A session."""

    token: str
    weight: float
    seconds: float = 0


@dataclass(eq=False, slots=True)
class Turn:
    """The right to run one program."""

    party: Party
    expected: float
    prepaid: float = 0
    """The time of the brief programs that the session ran with no turn, just before this one."""
    resumes: bool = False
    """Its program is back from a host callback, and its session's other turns may be behind it."""
    started: float | None = None

    def is_overdue(self, now: float) -> bool:
        patience = min(max(3 * self.expected, MIN_PATIENCE), MAX_PATIENCE)
        return self.started is not None and now - self.started > patience


@dataclass(eq=False, slots=True)
class _Token:
    time: float = 0
    session_clock: float = 0
    sessions: int = 0


@dataclass(eq=False, slots=True)
class _Session:
    token: _Token
    time: float = 0
    due_back: float = 0
    is_prompt: bool = False
    running: list[Turn] = field(default_factory=list)

    @property
    def rank(self) -> tuple[float, float]:
        return self.token.time, self.time


class FairQueue:
    def __init__(self, runs_in_order: bool) -> None:
        self.waiting: list[Turn] = []
        self.running: list[Turn] = []
        self.held_until: float | None = None
        """When to call `admit` again, though nothing else has happened."""
        self._runs_in_order = runs_in_order
        self._tokens: dict[str, _Token] = {}
        self._sessions: dict[Party, _Session] = {}
        self._clock = 0.0
        self._charged_until = 0.0
        self._just_left: _Session | None = None

    def request(self, turn: Turn, now: float) -> None:
        party = turn.party
        if (session := self._sessions.get(party)) is None:
            token = self._tokens.setdefault(party.token, _Token())
            token.sessions += 1
            session = self._sessions[party] = _Session(token)
        if self.running and all(each.is_overdue(now) for each in self.running):
            # Or it would later owe the newcomer for time in which nobody waited.
            self.charge_running(now)
            self._advance_clocks(self.running[0].party, now)
        token = session.token
        token.time = max(token.time, self._clock - HEAD_START / party.weight)
        session.time = max(session.time, token.session_clock - HEAD_START)
        self._charge(party, turn.prepaid)
        if not session.running:
            session.is_prompt = now <= session.due_back
        if self._just_left is session:
            self._just_left = None
        self.waiting.append(turn)

    def admit(self, now: float) -> list[Turn]:
        """Start the turns that may start, and return them."""
        admitted = []
        self.held_until = None
        while (turn := self._first_in_line(now)) is not None and self._may_start(turn, now):
            self.waiting.remove(turn)
            self.running.append(turn)
            self._sessions[turn.party].running.append(turn)
            turn.started = now
            admitted.append(turn)
        return admitted

    def finish(self, turn: Turn, now: float) -> None:
        """End a turn, or withdraw one that is waiting."""
        if turn in self.waiting:
            self.waiting.remove(turn)
        if turn not in self.running:
            return
        assert turn.started is not None
        # The device's time is charged once, to whichever turn was the oldest to be using it.
        oldest = next((each for each in self.running if not each.is_overdue(now)), self.running[0])
        if oldest is not turn:
            self._charge_until(oldest, turn.started)
        self._charge_until(turn, now)
        self._advance_clocks(turn.party, now)
        session = self._sessions[turn.party]
        self.running.remove(turn)
        session.running.remove(turn)
        took = now - turn.started
        session.due_back = now + min(took * HOLD_SHARE, MAX_HOLD)
        is_gone = not session.running and all(each.party is not turn.party for each in self.waiting)
        if is_gone and session.is_prompt and took >= BRIEF:
            self._just_left = session

    def charge_running(self, now: float) -> None:
        """Bring the times up to date, though no turn has ended."""
        timely = [each for each in self.running if not each.is_overdue(now)]
        if timely:
            self._charge_until(timely[0], now)
        elif self.running:
            since = max(self._charged_until, self.running[0].started or now)
            for turn in self.running:
                self._charge(turn.party, max(now - since, 0) / len(self.running))
            self._charged_until = max(now, since)

    def leave(self, party: Party, now: float) -> None:
        for turn in [each for each in self.waiting + self.running if each.party is party]:
            self.finish(turn, now)
        if (session := self._sessions.pop(party, None)) is not None:
            session.token.sessions -= 1
            if self._just_left is session:
                self._just_left = None
        # A token that is in debt stays, or reconnecting would clear the debt.
        self._tokens = {
            name: token
            for name, token in self._tokens.items()
            if token.sessions or token.time > self._clock
        }

    def _first_in_line(self, now: float) -> Turn | None:
        first, least = None, (0.0, 0.0)
        for turn in self.waiting:
            session = self._sessions[turn.party]
            own = [] if turn.resumes else session.running
            if len(own) >= MAX_DEPTH or (len(own) >= 2 and own[0].is_overdue(now)):
                continue
            if (
                first is None
                or session.rank < least
                or (turn.resumes and turn.party is first.party)
            ):
                first, least = turn, session.rank
        away = self._just_left
        if first is not None and away is not None and now < away.due_back and away.rank < least:
            self.held_until = away.due_back
            return None
        return first

    def _may_start(self, turn: Turn, now: float) -> bool:
        ahead = [each for each in self.running if not each.is_overdue(now)]
        if turn.resumes:
            ahead = [each for each in ahead if each.party is not turn.party]
        backlog = sum(max(each.expected, now - (each.started or now)) for each in ahead)
        own = sum(each.party is turn.party for each in ahead)
        if backlog < HORIZON or (turn.expected < BRIEF and not own):
            return True
        if own == len(ahead) and all(each.party is turn.party for each in self.waiting):
            return own < 2 or backlog < SOLO_HORIZON
        return self._runs_in_order and len(ahead) < 2

    def _charge_until(self, turn: Turn, time: float) -> None:
        assert turn.started is not None
        seconds = time - max(turn.started, self._charged_until)
        if seconds > 0:
            self._charged_until = time
            # What it prepaid may still have been running.
            self._charge(turn.party, max(seconds - turn.prepaid, 0))
            turn.prepaid = max(turn.prepaid - seconds, 0)

    def _charge(self, party: Party, seconds: float) -> None:
        session = self._sessions[party]
        party.seconds += seconds
        session.time += seconds
        session.token.time += seconds / party.weight

    def _advance_clocks(self, party: Party, now: float) -> None:
        """A clock follows the least time among those present. Newcomers start from it."""
        session = self._sessions[party]
        present = [session] + [
            self._sessions[turn.party]
            for turn in self.waiting + self.running
            if not turn.is_overdue(now) and not self._is_held_up(turn, now)
        ]
        token = session.token
        self._clock = max(self._clock, min(each.token.time for each in present))
        siblings = (each.time for each in present if each.token is token)
        token.session_clock = max(token.session_clock, min(siblings))

    def _is_held_up(self, turn: Turn, now: float) -> bool:
        own = self._sessions[turn.party].running
        return bool(own) and own[0].is_overdue(now)
