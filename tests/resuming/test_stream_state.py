"""The client's reconnecting, as seeded sequences of events with no sockets, threads or sleeps."""

import random

import pytest

from outboard.wire import stream_state as rules
from outboard.wire.connection import CONNECT_SECONDS, ConnectionEnded, Unproven
from outboard.wire.stream_state import Facts, State, StreamState
from outboard_proto import errors
from outboard_proto.replay import CLOSE_REASON_KEY
from outboard_proto.v1.outboard_pb2 import Hello, Welcome

GRACE = 20
CUT = ConnectionEnded(errors.Unavailable.code, "cut")
RESET = ConnectionEnded(errors.Internal.code, "reset")
CANCELLED = ConnectionEnded(errors.Cancelled.code, "cancelled")
EVICTED = ConnectionEnded(errors.Aborted.code, "evicted", {CLOSE_REASON_KEY: "1"})
FINAL = [
    EVICTED,
    ConnectionEnded(errors.Unauthenticated.code, "revoked"),
    ConnectionEnded(errors.ResourceExhausted.code, "too large"),
    Unproven(errors.Unauthenticated.code, "is an impostor"),
]


class Simulation:
    """A server, a network and a program that do what the seed says, around one machine."""

    def __init__(self, seed, seen):
        self.random, self.seen = random.Random(seed), seen
        self.machine = StreamState("there", self.random)
        self.secret = b"secret" if self.chance(0.9) else b""
        self.luck = self.random.choice([0.05, 0.5, 0.9])  # that a connection is welcomed
        self.facts = Facts(0.0)
        self.hello = None  # of the connection that is being read
        self.is_welcomed = self.is_cancelled = False
        self.sent, self.in_transit, self.arrived = [], [], []
        self.attempt = self.goodbyes = 0
        self.give_up_by = None
        self.was_closed_by_server = self.has_cause_to_fail = False

    def chance(self, share):
        return self.random.random() < share

    def run(self):
        machine = self.machine
        self.handle(rules.Start(Hello(can_resume=True)))
        for _ in range(self.random.randrange(60)):
            if machine.failure is None:
                self.step()
        had_session = self.secret and machine.welcome.session_id
        was_healthy = machine.failure is None
        for event in (rules.Close(errors.Cancelled("closed")), rules.Leave()):
            began = self.facts.now
            self.handle(event)
            while machine.state is not State.STOPPED:
                self.step()
            assert self.facts.now - began <= rules.GOODBYE_SECONDS + 1e-9
        if had_session and was_healthy and not self.was_closed_by_server:
            assert self.goodbyes or self.facts.server_has_exited

    def step(self):
        machine, now = self.machine, self.facts.now
        if self.chance(0.005):
            self.facts = self.facts._replace(server_has_exited=True)
            self.has_cause_to_fail = True
        if self.chance(0.01):
            self.facts = self.facts._replace(program_has_ended=True)
        if self.chance(0.01):
            self.has_cause_to_fail = True
            self.handle(rules.Close(errors.Cancelled("closed")))
        elif machine.state is State.OPEN and self.chance(0.6):
            self.carry_frames()
        elif machine.deadline is not None and (self.hello is None or self.chance(0.2)):
            self.facts = self.facts._replace(now=max(now, machine.deadline))
            self.handle(rules.TimedOut())
        elif not self.is_welcomed and self.chance(self.luck):
            self.is_welcomed = True
            welcome = Welcome(session_id="1", received=len(self.arrived))
            if not self.hello.HasField("resume"):
                welcome.secret, welcome.grace_seconds = self.secret, GRACE
            self.handle(rules.Welcomed(welcome))
        else:
            self.end_connection()

    def carry_frames(self):
        self.sent.append(frame := b"%d" % len(self.sent))
        self.machine.replay.add(len(self.sent), frame)
        self.in_transit.append(frame)
        while self.in_transit and self.chance(0.5):
            self.arrived.append(self.in_transit.pop(0))
        if self.chance(0.3):
            self.machine.acks.add(b"reply")
            self.machine.replay.acknowledge(len(self.arrived))

    def end_connection(self):
        ending = CANCELLED if self.is_cancelled else self.random.choice([CUT, CUT, RESET])
        if self.chance(0.03) or (self.goodbyes and self.chance(0.5)):
            ending, self.has_cause_to_fail = self.random.choice(FINAL), True
        self.hello, self.in_transit = None, []
        if self.chance(0.02):
            self.has_cause_to_fail = True
            self.handle(rules.Failed(errors.InvalidArgument("a bad frame")))
        else:
            self.was_closed_by_server |= ending.closes_session
            self.handle(rules.Ended(ending))

    def handle(self, event):
        machine, now = self.machine, self.facts.now
        before, failure = machine.state, machine.failure
        self.seen.add((before, type(event)))
        actions = machine.handle(event, self.facts)
        if machine.state is State.OPEN:
            self.give_up_by = None
        elif before is State.OPEN:
            self.give_up_by = now + GRACE
        if failure is not None:
            assert machine.failure is failure
        elif machine.failure is not None and not isinstance(event, rules.Close):
            self.check_failure(before)
        for action in actions:
            self.perform(action)
        self.check()

    def perform(self, action):
        machine = self.machine
        match action:
            case rules.Connect(hello):
                assert self.hello is None and not self.was_closed_by_server
                assert hello.resume.goodbye == (machine.failure is not None)
                if hello.HasField("resume"):
                    assert hello.resume.secret == self.secret != b""
                    assert hello.resume.received == machine.acks.count
                    assert hello.resume.attempt > self.attempt
                self.attempt = hello.resume.attempt
                self.goodbyes += hello.resume.goodbye
                if self.chance(0.05):
                    self.handle(rules.Failed(errors.Unavailable("no such host")))
                else:
                    self.hello, self.is_welcomed, self.is_cancelled = hello, False, False
            case rules.Resend(frames):
                self.in_transit = frames
            case rules.Diagnose():
                kind = errors.Unavailable if self.chance(0.9) else errors.Unauthenticated
                self.has_cause_to_fail |= kind is not errors.Unavailable
                event = rules.Diagnosed if self.chance(0.9) else rules.Failed
                self.has_cause_to_fail |= event is rules.Failed
                self.handle(event(kind("diagnosed")))
            case rules.Cancel():
                assert self.hello is not None
                self.is_cancelled = True
            case rules.SayGoodbye():
                assert self.hello is not None and self.is_welcomed
                self.goodbyes += 1

    def check(self):
        machine, state = self.machine, self.machine.state
        assert (self.hello is None) == (state in (State.BACKING_OFF, State.STOPPED))
        assert (machine.failure is None) != (state in (State.CLOSING, State.STOPPED, State.LEAVING))
        if state is State.OPEN:
            assert self.arrived + self.in_transit == self.sent  # each once, and in order
        elif state is not State.STOPPED:  # it never waits for ever
            assert machine.deadline is not None or self.is_cancelled
            assert (machine.deadline or 0) <= self.facts.now + CONNECT_SECONDS
        if state is State.BACKING_OFF:
            assert machine.deadline <= self.give_up_by

    def check_failure(self, state):
        """Cuts alone never end a session that can resume before its time."""
        failure = self.machine.failure
        assert isinstance(failure, errors.Error | ConnectionEnded)
        if self.secret and state is not State.OPENING and not self.has_cause_to_fail:
            assert "could not be reached again" in str(failure)
            assert self.facts.now >= self.give_up_by or self.facts.program_has_ended


def test_seeded_sequences_keep_the_invariants_and_reach_every_rule():
    seen = set()
    for seed in range(4000):
        try:
            Simulation(seed, seen).run()
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert seen == {(state, event) for state, row in rules.RULES.items() for event in row}


def opened():
    machine = StreamState("there", random.Random(0))
    machine.handle(rules.Start(Hello()), Facts(0))
    machine.handle(rules.Welcomed(Welcome(session_id="1", secret=b"s", grace_seconds=99)), Facts(0))
    return machine


def test_an_illegal_transition_names_the_event_and_the_state():
    with pytest.raises(errors.Internal, match="TimedOut cannot happen in OPEN"):
        opened().handle(rules.TimedOut(), Facts(0))


@pytest.mark.parametrize("had_replies", [True, False])
def test_backoff_grows_to_a_limit_and_leaves_the_programs_randomness_alone(had_replies):
    state, machine, pauses = random.getstate(), opened(), []
    if had_replies:
        machine.acks.add(b"reply")
    for _ in range(30):
        machine.handle(rules.Ended(CUT), Facts(0))
        pauses.append(machine.deadline)
        machine.handle(rules.TimedOut(), Facts(0))
    assert (pauses[0] == 0) == had_replies
    assert pauses[:7] == sorted(pauses[:7])
    assert all(0.5 <= pause / rules.MAX_BACKOFF_SECONDS <= 1 for pause in pauses[10:])
    assert len(set(pauses)) == 30
    assert random.getstate() == state


def test_a_welcome_with_an_impossible_count_closes_the_session():
    machine = opened()
    machine.handle(rules.Ended(CUT), Facts(0))
    machine.handle(rules.TimedOut(), Facts(1))
    [action] = machine.handle(rules.Welcomed(Welcome(received=7)), Facts(1))
    assert (type(action), machine.state) == (rules.SayGoodbye, State.CLOSING)
    assert "cannot resume from 7" in str(machine.failure)
