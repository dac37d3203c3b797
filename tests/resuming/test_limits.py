"""Large messages, and clients that speak gRPC by themselves, against a real server."""

import contextlib
import queue

import grpc
import numpy as np
import pytest

from outboard.wire.batches import MAX_COMMAND_BYTES
from outboard.wire.stream import CommandStream
from outboard_proto import errors, framing
from outboard_proto.replay import CLOSE_REASON_KEY
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.outboard_pb2 import Batch, Command, Hello, Replies
from servers import eventually


@contextlib.contextmanager
def raw_session(server, **hello):
    """Yields the session's id, a function that sends a batch, and the call."""
    batches = queue.Queue()
    batches.put(Batch(hello=Hello(protocol_version=1, **hello)))
    token = [("authorization", f"Bearer {server.parsed.token}")]
    with grpc.insecure_channel(str(server.parsed), [("grpc.http2.bdp_probe", 0)]) as channel:
        method = channel.stream_stream(
            "/outboard.v1.Outboard/Session", Batch.SerializeToString, Replies.FromString
        )
        call = method(iter(batches.get, None), metadata=token)
        try:
            yield next(call).welcome.session_id, batches.put, call
        finally:
            batches.put(None)


def flood(count):
    """Asks for `count` MiB of replies."""
    spec = TensorSpec([1 << 18], "uint8").to_wire()
    fetches = [Command(id=2 + index, fetch={"tensor": 1}) for index in range(4 * count)]
    upload = Command(id=1, data_size=1 << 18, upload={"spec": spec})
    return Batch(data=bytes(1 << 18), commands=[upload, *fetches])


def test_a_client_that_knows_nothing_of_resuming_needs_no_receipts_and_no_goodbye(server):
    with raw_session(server) as (id, send, call):
        send(flood(48))
        send(None)
        assert sum(len(frame.data) for frame in call) == 48 << 20
    with raw_session(server) as (other, _, call):
        call.cancel()
    eventually(lambda: server.session(id) is None and server.session(other) is None)


@pytest.mark.parametrize("can_resume", [False, True])
def test_a_client_that_does_not_read_is_evicted_all_the_same(server, can_resume):
    with raw_session(server, can_resume=can_resume) as (id, send, call):
        send(flood(1000))
        eventually(lambda: server.session(id).tensors)
        server.evict(id, "read your replies")
        assert server.session(id) is None
        with pytest.raises(grpc.RpcError, match="read your replies"):
            list(call)
        assert CLOSE_REASON_KEY in dict(call.trailing_metadata())


def test_a_message_past_the_limit_is_refused(server):
    with raw_session(server) as (id, send, call), pytest.raises(grpc.RpcError) as end:
        send(Batch(data=bytes(framing.MAX_FRAME_BYTES)))
        list(call)
    assert end.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    eventually(lambda: server.session(id) is None)


def test_our_client_splits_a_large_batch_and_refuses_a_large_command(server):
    def padded(size):
        command = Command(nothing={})
        command.MergeFromString(b"\xfa\x7f" + framing.write_varint(size) + bytes(size))  # unknown
        return command

    with contextlib.closing(CommandStream(server.address)) as stream:
        with pytest.raises(errors.ResourceExhausted, match=f"limit of {MAX_COMMAND_BYTES}"):
            stream.request(padded(MAX_COMMAND_BYTES))
        huge = padded(framing.MAX_FRAME_BYTES)
        huge.id = stream.new_ids()
        stream.send(huge)
        with pytest.raises(errors.ResourceExhausted, match=f"limit of {MAX_COMMAND_BYTES}"):
            stream.request(Command(fetch={"tensor": huge.id}))
        id, spec = stream.new_ids(), TensorSpec([2], "uint8").to_wire()
        upload = Command(id=id, data_size=2, upload={"spec": spec})
        items = [(padded(33 << 20), b""), (upload, b"\1\2"), (padded(33 << 20), b"")]
        stream.outbox._items.extend([(*item, None, 0) for item in items])  # so as one batch
        _, data = stream.request(Command(fetch={"tensor": id}))
        assert np.asarray(data).tolist() == [1, 2]
