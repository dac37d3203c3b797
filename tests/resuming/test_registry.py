"""The session registry, with connections in memory and sessions that only record."""

import contextlib
import threading
import types
from queue import Empty, SimpleQueue

import numpy as np
import pytest

from outboard_proto import errors, framing
from outboard_proto.replay import REPLAY_BYTES
from outboard_proto.v1.devices_pb2 import Platform
from outboard_proto.v1.outboard_pb2 import Batch, Command, Hello, Replies, Reply, Resume
from outboard_proto.v1.status_pb2 import SessionStatus
from outboard_server import connection as runner
from outboard_server.access.rights import Token
from outboard_server.transport import handshake, registry, replies
from servers import eventually

ALICE, BOB = Token("alice"), Token("bob")
BLOCK, FLOOD = 1000, 1001
"""Ids of commands that wait until they are let go, and that have a huge reply."""


class Session:
    executions, is_lost, is_freed = 0, False, False

    def __init__(self, id, hello, token, host, replies, on_fault):
        self.id, self.token, self.backend, self.replies = id, token, host.backend, replies
        self.lock, self.let_go = threading.Lock(), host.let_go
        self.taken = []
        self.catch_up, self.interrupt = replies.flush, replies.close

    def first_credit(self):
        return None

    def status(self):
        return SessionStatus(id=self.id)

    def take(self, command, data):
        self.taken.append(command.id)
        with self.lock:
            if command.id == BLOCK:
                self.let_go.wait()
        if command.id == FLOOD:
            array = np.ones(3 * REPLAY_BYTES, np.uint8)
            self.replies.stream(Reply(id=FLOOD), [array])
            array[:] = 0  # as a donation might
            self.let_go.set()
        else:
            self.replies.post_outcome(command.id)

    def close(self):
        with self.lock:
            self.is_freed = True


class Connection:
    transport_name = "memory"

    def __init__(self):
        self.up, self.down = SimpleQueue(), SimpleQueue()
        self.is_over, self.reason, self.closes_session = False, None, False
        self.callbacks = []
        self.send = self.down.put

    def receive(self, timeout=None, place=None):
        try:
            return None if self.is_over else self.up.get(timeout=timeout)
        except Empty:
            raise TimeoutError from None

    def when_over(self, callback):
        self.callbacks.append(callback)
        if self.is_over:
            callback()

    def end(self, reason, closes_session=True):
        if not self.is_over:
            self.reason, self.closes_session = reason, closes_session
            self.drop()

    def drop(self):
        self.is_over = True
        self.up.put(None)
        with contextlib.suppress(IndexError):
            while True:
                self.callbacks.pop()()

    def say(self, *ids, **batch):
        self.up.put(Batch(commands=[Command(id=id) for id in ids], **batch).SerializeToString())

    def hear(self):
        return framing.decode(Replies, self.down.get(timeout=30))[0]

    def hear_data(self):
        return bytes(framing.decode(Replies, self.down.get(timeout=30))[1])

    def answers(self):
        return [reply.id for reply in self.hear().replies]


class Host:
    def __init__(self):
        self.settings = types.SimpleNamespace(resume_grace=300)
        self.backend = types.SimpleNamespace(
            jaxlib_version="0.10.0", description=Platform(), isolate_thread=lambda: None
        )
        self.let_go = threading.Event()
        self.registry = registry.SessionRegistry(self)
        self.handshakes = handshake.Handshakes(self.registry)

    def dial(self, hello, authenticate):
        connection = Connection()
        connection.say(hello=hello)
        self.handshakes.answer(connection, authenticate)
        connection.welcome = None if connection.down.empty() else connection.hear().welcome
        return connection

    def open(self, token=ALICE, can_resume=True):
        connection = self.dial(Hello(protocol_version=1, can_resume=can_resume), lambda: token)
        connection.session = connection.welcome and self.registry.sessions()[-1]
        return connection

    def resume(self, first, token=ALICE, **fields):
        fields = {"session_id": first.welcome.session_id, "secret": first.welcome.secret} | fields
        return self.dial(Hello(resume=Resume(**{"attempt": 1} | fields)), lambda: token)

    def evict(self, connection):
        return self.registry.end(lambda each: each is connection.session, errors.Aborted("evicted"))


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(runner, "Session", Session)
    monkeypatch.setattr(registry, "MAX_CLOSE_REASONS", 2)
    before, host = set(threading.enumerate()), Host()
    yield host
    host.let_go.set()
    host.registry.end(lambda _: True, errors.Cancelled("the test is over"))
    eventually(lambda: set(threading.enumerate()) <= before)


def test_a_resume_in_the_middle_of_a_batch_is_welcomed_at_once(host):
    old = host.open()
    old.say(1)
    assert old.answers() == [1]
    old.say(2, BLOCK, 3)
    old.say(4)  # never read
    eventually(lambda: BLOCK in old.session.taken)
    new = host.resume(old, received=0)
    assert (new.welcome.received, new.answers(), old.is_over) == (4, [1], True)
    new.say(4, sequence=4)
    host.let_go.set()
    assert new.answers() + new.answers() == [2, BLOCK, 3, 4]
    assert old.session.taken == [1, 2, BLOCK, 3, 4]


def test_only_its_own_client_resumes_or_ends_a_session(host):
    connection, plain = host.open(), host.open(can_resume=False)
    for goodbye in (False, True):
        for stranger in (
            host.resume(connection, goodbye=goodbye, secret=bytes(32)),
            host.resume(connection, goodbye=goodbye, secret=b""),
            host.resume(connection, goodbye=goodbye, token=BOB),
            host.resume(connection, goodbye=goodbye, token=Token("alice", digest=b"made anew")),
            host.resume(plain, goodbye=goodbye),
        ):
            assert "does not know this session" in str(stranger.reason)
    assert not connection.is_over
    assert not plain.is_over


def test_a_late_attempt_does_not_displace_its_successor(host):
    first = host.open()
    second, late = host.resume(first, attempt=2), host.resume(first, attempt=1)
    assert (late.is_over, late.closes_session) == (True, False)
    second.say(1)
    assert second.answers() == [1]


def test_a_count_that_cannot_be_ends_the_session(host):
    assert "cannot resume from 5" in str(host.resume(host.open(), received=5).reason)
    connection = host.open()
    connection.say(received=5)
    eventually(lambda: "5 are acknowledged, but only 0" in str(connection.reason))


def test_a_session_that_cannot_resume_ends_with_its_connection(host):
    plain = host.open(can_resume=False)
    host.settings.resume_grace = 0
    for connection in (plain, host.open()):
        assert not connection.welcome.secret
        connection.drop()
        eventually(lambda connection=connection: connection.session.is_freed)


def test_the_newest_close_reasons_are_remembered_for_their_own_clients(host):
    connections = [host.open() for _ in range(3)]
    for connection in connections:
        connection.drop()
        assert connection.session.is_lost
        assert host.evict(connection) == [connection.session]
        assert connection.session.is_freed
    reasons = [host.resume(connection).reason for connection in connections]
    assert list(map(type, reasons)) == [errors.Unavailable, errors.Aborted, errors.Aborted]
    assert "does not know" in str(host.resume(connections[2], token=BOB).reason)


def test_a_refusal_is_for_new_sessions_only(host):
    connection = host.open()
    host.registry.refusal = errors.Unavailable("stopping")
    assert str(host.open().reason) == "stopping"
    assert host.resume(connection).welcome


def test_a_token_that_is_revoked_while_its_session_opens(host):
    def authenticate():
        if host.registry.sessions():
            raise errors.Unauthenticated("revoked")
        return ALICE

    connection = host.dial(Hello(protocol_version=1), authenticate)
    assert (connection.welcome, str(connection.reason)) == (None, "revoked")
    eventually(lambda: not host.registry.sessions())


def test_one_token_cannot_take_every_session(host, monkeypatch):
    monkeypatch.setattr(registry, "MAX_SESSIONS_PER_TOKEN", 2)
    monkeypatch.setattr(registry, "MAX_SESSIONS", 3)
    lost, _ = host.open(), host.open()
    lost.drop()
    assert "'alice' already has its limit of 2 sessions, of which 1 wait" in str(host.open().reason)
    assert host.open(BOB).welcome
    assert "the server already has its limit of 3" in str(host.open(BOB).reason)
    assert host.resume(lost).welcome
    host.resume(lost, goodbye=True)
    assert host.open().welcome


@pytest.mark.parametrize("how", ["eviction", "grace", "goodbye"])
def test_a_stuck_session_ends_and_counts_until_its_thread_returns(host, monkeypatch, caplog, how):
    monkeypatch.setattr(registry, "MAX_SESSIONS_PER_TOKEN", 1)
    monkeypatch.setattr(registry, "LEAVING_SECONDS", 0.05)
    host.settings.resume_grace = 0.05
    connection = host.open()
    connection.say(BLOCK)
    eventually(connection.session.lock.locked)
    if how == "eviction":
        host.evict(connection)
        assert str(connection.reason) == "evicted"
    elif how == "grace":
        connection.drop()
    else:
        host.resume(connection, goodbye=True)
    eventually(lambda: "still inside a program" in caplog.text)
    assert not host.registry.sessions()
    assert "1 have ended inside a program" in str(host.open().reason)
    host.let_go.set()
    eventually(lambda: host.open().welcome)
    assert connection.session.is_freed


def test_a_client_that_never_acknowledges_holds_up_only_itself_in_bounded_memory(host):
    connection, other = host.open(), host.open()
    connection.say(FLOOD)
    frames = REPLAY_BYTES // framing.CHUNK_BYTES
    eventually(lambda: connection.down.qsize() == frames)
    other.say(1)
    assert other.answers() == [1]
    for _ in range(frames + 1):
        connection.say(2, data=bytes(framing.CHUNK_BYTES))
    eventually(lambda: connection.is_over)
    assert isinstance(connection.reason, errors.ResourceExhausted)
    assert (connection.down.qsize(), connection.session.taken) == (frames, [FLOOD])


def test_a_replay_never_reads_an_array_that_has_been_handed_back(host):
    connection, frames = host.open(), 3 * REPLAY_BYTES // framing.CHUNK_BYTES
    connection.say(FLOOD)
    last = frames - REPLAY_BYTES // framing.CHUNK_BYTES  # the least that lets the stream end
    for received in range(1, last + 1):
        connection.hear()
        connection.say(received=received)
    host.let_go.wait()
    again = host.resume(connection, received=last)
    for _ in range(frames - last):
        assert again.hear_data() == b"\1" * framing.CHUNK_BYTES


def test_replies_that_come_due_together_are_bounded(monkeypatch):
    monkeypatch.setattr(replies, "MAX_QUEUED_BYTES", 16)
    frames = []
    stream = replies.ReplyStream(frames.append)
    for _ in range(2):
        for id in range(3):
            stream.post(Reply(id=id, done={}), [np.zeros(8, np.uint8)])
        stream.flush()
        sent = Replies.FromString(frames.pop()).replies
        assert [reply.failure.code for reply in sent] == [0, 0, errors.ResourceExhausted.code]


def test_handshakes_are_limited_in_time_number_and_size(host, monkeypatch):
    monkeypatch.setattr(handshake, "MAX_HANDSHAKES_PER_TOKEN", 1)
    waiting = Connection()
    threading.Thread(target=host.handshakes.answer, args=[waiting, lambda: ALICE]).start()
    eventually(lambda: host.handshakes._under_way)
    refused = host.open()
    assert "limit of 1 streams that have sent no hello" in str(refused.reason)
    assert host.open(BOB).welcome
    waiting.say(hello=Hello(name="x" * handshake.MAX_HELLO_BYTES))
    eventually(lambda: "past the limit of 1048576" in str(waiting.reason))

    monkeypatch.setattr(handshake, "HELLO_SECONDS", 0.01)
    host.handshakes.answer(silent := Connection(), lambda: ALICE)
    assert "no hello came within 0.01 seconds" in str(silent.reason)
    assert not refused.closes_session
    assert not silent.closes_session
