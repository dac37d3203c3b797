"""The decisions behind resuming, with no sockets and no threads."""

import itertools
import subprocess
import sys
from collections import deque

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from outboard_proto import errors, processes
from outboard_proto.replay import FRAME_OVERHEAD, Acks, Backlog, Replay
from outboard_proto.v1.outboard_pb2 import Process
from servers import eventually

LIMIT, LARGEST = 2000, 900


class Conversation(RuleBasedStateMachine):
    """A client and a server whose connection loses whatever is on it when it is cut."""

    def __init__(self):
        super().__init__()
        self.batches, self.replies = Replay(LIMIT), Replay(LIMIT)
        self.backlog, self.acks = Backlog(LIMIT), Acks(LIMIT // 4)
        self.up, self.down = deque(), deque()
        self.names = itertools.count()
        self.batches_sent, self.replies_sent, self.taken, self.delivered = [], [], [], []
        self.commands_in = {}
        self.arrived = self.acknowledged = 0

    def frame(self, size):
        return b"%d " % next(self.names) + bytes(size - 10)

    @precondition(lambda self: not self.batches.is_full())
    @rule(commands=st.integers(1, 3), size=st.integers(10, LARGEST))
    def client_sends(self, commands, size):
        self.batches_sent.append(frame := self.frame(size))
        self.commands_in[frame] = commands
        self.batches.add(self.batches.end + commands, frame)
        self.up.append(frame)

    @precondition(lambda self: not self.replies.is_full())
    @rule(size=st.integers(10, LARGEST))
    def server_sends(self, size):
        self.replies_sent.append(frame := self.frame(size))
        self.replies.add(self.replies.end + 1, frame)
        self.down.append(frame)

    @precondition(lambda self: self.up)
    @rule()
    def server_reads(self):
        if isinstance(frame := self.up.popleft(), int):
            self.replies.acknowledge(frame)
        else:
            self.backlog.add(frame)
            self.arrived += self.commands_in[frame]

    @precondition(lambda self: self.backlog.frames)
    @rule()
    def server_takes(self):
        self.taken.append(frame := self.backlog.pop())
        self.acknowledged += self.commands_in[frame]
        self.down.append(self.acknowledged)

    @precondition(lambda self: self.down)
    @rule()
    def client_reads(self):
        if isinstance(frame := self.down.popleft(), int):
            self.batches.acknowledge(frame)
        else:
            self.delivered.append(frame)
            if self.acks.add(frame):
                self.up.append(self.acks.report())

    @rule()
    def cut_and_resume(self):
        self.up = deque(self.batches.after(self.arrived))
        self.down = deque([*self.replies.after(self.acks.count), self.acknowledged])
        self.replies.acknowledge(self.acks.count)

    @invariant()
    def what_is_kept_is_bounded(self):
        for replay in (self.batches, self.replies):
            kept = sum(len(frame) + FRAME_OVERHEAD for *_, frame in replay._frames)
            assert kept < LIMIT + LARGEST + FRAME_OVERHEAD
            assert replay.is_full() == (kept >= LIMIT)

    def teardown(self):
        """Everything arrives once and in order, and neither end is left waiting for the other."""
        while self.up or self.down or self.backlog.frames:
            if self.up:
                self.server_reads()
            elif self.down:
                self.client_reads()
            else:
                self.server_takes()
        assert (self.taken, self.delivered) == (self.batches_sent, self.replies_sent)
        assert not self.batches.is_full()
        assert not self.replies.is_full()


TestConversation = Conversation.TestCase
TestConversation.settings = settings(max_examples=60, stateful_step_count=60)


@pytest.mark.parametrize("count", [0, 3, 7])
def test_a_count_that_is_forgotten_or_within_a_frame_or_too_high_is_refused(count):
    replay = Replay()
    for end in (2, 4, 6):
        replay.add(end, bytes([end]))
    replay.acknowledge(3)
    assert (replay.after(2), replay.after(6)) == ([b"\4", b"\6"], [])
    with pytest.raises(errors.InvalidArgument, match=f"cannot resume from {count}: 2 are ack"):
        replay.after(count)
    with pytest.raises(errors.InvalidArgument, match="7 are acknowledged, but only 6"):
        replay.acknowledge(7)


def test_even_empty_frames_fill_a_backlog():
    backlog = Backlog(3 * FRAME_OVERHEAD)
    for _ in range(3):
        backlog.add(b"")
    with pytest.raises(errors.ResourceExhausted, match="768 bytes"):
        backlog.add(b"")


def test_a_process_has_ended_even_before_it_is_reaped():
    code = """if True:
        import pathlib
        from outboard_proto.processes import this_process
        pathlib.Path("/proc/self/comm").write_bytes(b"a) Z (\\xff")
        input(this_process().SerializeToString().hex() + "\\n")
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        process = processes.if_visible(Process.FromString(bytes.fromhex(child.stdout.readline())))
        assert process.pid == child.pid
        assert not processes.has_ended(process)
        child.kill()
        eventually(lambda: processes.has_ended(process))
    assert processes.has_ended(process)


@pytest.mark.parametrize("change", [{"machine": "another"}, {"start_time": 1}, {"pid": 2**32 - 1}])
def test_a_process_that_cannot_be_seen_is_never_taken_for_ended(change):
    process = processes.this_process()
    process.MergeFrom(Process(**change))
    assert not processes.has_ended(processes.if_visible(process))
