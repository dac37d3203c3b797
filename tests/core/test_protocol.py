"""The protocol as a client other than ours may speak it, rightly or wrongly."""

import contextlib

import grpc
import numpy as np
import pytest

from outboard.wire.receivers import Answer
from outboard.wire.stream import CommandStream
from outboard_proto import errors
from outboard_proto.formats import xla_pb2
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.outboard_pb2 import Batch, Command, Hello
from outboard_proto.v1.tensor_pb2 import Failure
from servers import eventually

ADD = """
func.func @main(%a: tensor<2xf32> {tf.aliasing_output = 0 : i32}, %b: tensor<2xf32>)
    -> tensor<2xf32> {
  %sum = stablehlo.add %a, %b : tensor<2xf32>
  return %sum : tensor<2xf32>
}
"""
PAIR = TensorSpec([2], "float32").to_wire()
HELLO = Batch(hello=Hello(protocol_version=1))


class Client:
    def __init__(self, server):
        self.stream = CommandStream(server.address)

    def make(self, arrays=(), **kind):
        id = self.stream.new_ids()
        self.stream.send(Command(id=id, **kind), arrays)
        return id

    def put(self, *values, dtype="float32"):
        array = np.array(values, dtype)
        return self.make([array], upload={"spec": TensorSpec(array.shape, dtype).to_wire()})

    def attach(self, id, *values):
        spec = TensorSpec([len(values)], "float32").to_wire()
        self.stream.request(Command(attach={"tensor": id, "spec": spec}), [np.float32(values)])

    def compile(self, text, **request):
        code = np.frombuffer(text.encode(), np.uint8)
        return self.stream.request(Command(compile=request), [code])[0].id

    def add(self, a, b, **request):
        return self.make(execute={"executable": self.compile(ADD), "inputs": [a, b], **request})

    def get(self, id):
        _, data = self.stream.request(Command(fetch={"tensor": id}))
        return np.frombuffer(data, np.float32).tolist()


@pytest.fixture
def connect(server):
    with contextlib.ExitStack() as stack:

        def connect():
            client = Client(server)
            stack.callback(client.stream.close)
            return client

        yield connect


@pytest.fixture
def client(connect):
    return connect()


def test_ids_mean_something_only_inside_their_session(connect):
    a, b = connect(), connect()
    assert a.put(1) == b.put(2) == 1
    a.put(3)
    assert (a.get(1), b.get(1)) == ([1], [2])
    with pytest.raises(errors.NotFound):
        b.get(2)


def test_a_buffer_is_attached_later_to_a_declared_tensor(client):
    pending = client.make(declare={"spec": TensorSpec([None], "float32").to_wire()})
    waiting = client.add(client.put(1, 2), pending)
    assert client.get(client.add(client.put(1, 2), client.put(3, 4))) == [4, 6]
    client.attach(pending, 10, 20)
    assert client.get(waiting) == [11, 22]
    with pytest.raises(errors.FailedPrecondition):
        client.attach(pending, 0, 0)


def test_a_refused_attach_leaves_the_tensor_pending(client):
    pending = client.make(declare={"spec": PAIR})
    with pytest.raises(errors.InvalidArgument, match=r"float32\[2\].*float32\[3\]"):
        client.attach(pending, 1, 2, 3)
    client.stream.send(Command(id=pending, fail={"failure": Failure(code=10, message="why")}))
    with pytest.raises(errors.Aborted, match="why"):
        client.get(client.add(client.put(1, 2), pending))


def test_donation_does_not_harm_earlier_work_that_still_waits(client):
    x, pending = client.put(1, 2), client.make(declare={"spec": PAIR})
    reader = client.add(pending, x, keep=[0])
    assert client.get(client.add(x, client.put(10, 10))) == [11, 12]
    with pytest.raises(errors.NotFound, match="donated"):
        client.get(x)
    client.attach(pending, 100, 100)
    assert (client.get(reader), client.get(pending)) == ([101, 102], [100, 100])


def test_a_download_is_not_overwritten_by_a_later_donation(client):
    size = 1 << 22
    executable = client.compile(ADD.replace("<2x", f"<{size}x"))
    spec = TensorSpec([size], "float32").to_wire()
    ones, zeros = (client.make([np.full(size, n, "f4")], upload={"spec": spec}) for n in (1, 0))
    x = client.make(execute={"executable": executable, "inputs": [zeros, ones]})
    answer = Answer()
    client.stream.send(Command(id=client.stream.new_ids(), fetch={"tensor": x}), (), answer)
    y = client.make(execute={"executable": executable, "inputs": [x, ones]})
    answer.wait()
    assert (np.frombuffer(answer.data, "f4") == 1).all()
    assert set(client.get(y)) == {2}


BAD_TENSORS = {
    "takes 8 bytes, but 4": lambda c: c.make([np.float32([1])], upload={"spec": PAIR}),
    "0 is not the number of a supported dtype": lambda c: c.make(upload={}),
    "no memory 99": lambda c: c.make([np.float32([1, 2])], upload={"spec": PAIR, "memory": 99}),
    "length below -1": lambda c: c.make(
        declare={"spec": {"dtype": 11, "shape": {"lengths": [-2]}}}
    ),
    "needs 4.0 EiB, but this session holds": lambda c: c.make(
        more_size=2**62, upload={"spec": TensorSpec([2**60], "float32").to_wire()}
    ),
    "no tensor has id 999": lambda c: c.add(c.put(1, 2), 999),
    "no executable has id 999": lambda c: c.make(execute={"executable": 999}),
    "takes 2 inputs, but got 0": lambda c: c.make(execute={"executable": c.compile(ADD)}),
    r"must be float32\[2\], but it is int32\[2\]": lambda c: c.add(
        c.put(1, 2), c.put(1, 2, dtype="i4")
    ),
    "no memory 50": lambda c: c.make(copy={"tensor": c.put(1), "memory": 50}),
}


@pytest.mark.parametrize("message", BAD_TENSORS)
def test_a_bad_command_fails_its_own_result(client, message):
    with pytest.raises(errors.Error, match=message):
        client.get(BAD_TENSORS[message](client))
    assert client.get(client.put(5)) == [5]


def options(**build):
    return xla_pb2.CompileOptions(executable_build_options=build).SerializeToString()


def assignment(*ids):
    columns = [{"replica_device_ids": [id]} for id in ids]
    return {"replica_count": 1, "computation_count": len(ids), "computation_devices": columns}


ONE = {"num_replicas": 1, "num_partitions": 1}


@pytest.mark.parametrize(
    ("text", "serialized", "message"),
    [
        ("not a program", b"", "not StableHLO"),
        ("", b"", "main"),
        (f"module attributes {{mhlo.num_partitions = 2 : i32}} {{{ADD}}}", b"", "for 2 devices"),
        (ADD.replace("<2x", f"<{2**40}x{2**40}x"), b"", "no device could hold"),
        (ADD, b"\xff", "not an xla.CompileOptionsProto"),
        (ADD, options(num_replicas=1, num_partitions=999), "cannot run 1 replicas of 999"),
        (ADD, options(**ONE, device_assignment=assignment(999)), "no device 999"),
        (ADD, options(**ONE, device_assignment=assignment(0, 0)), "is not 1 replicas"),
        (ADD, options(**ONE, debug_options=b"\x0a\x7f"), "malformed debug options"),
    ],
)
def test_a_bad_program_is_refused(client, text, serialized, message):
    with pytest.raises(errors.Error, match=message):
        client.compile(text, options=serialized)
    assert client.get(client.add(client.put(1, 2), client.put(1, 1))) == [2, 3]


def test_a_path_in_the_debug_options_is_not_followed(client, tmp_path):
    path = str(tmp_path).encode()
    dump_to = b"\xea\x06" + bytes([len(path)]) + path  # field 109
    client.compile(ADD.replace("add", "maximum"), options=options(**ONE, debug_options=dump_to))
    assert not list(tmp_path.iterdir())


UPLOAD = Command(id=1, data_size=8, upload={"spec": PAIR})


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([Batch()], "starts with a batch that holds only `hello`"),
        ([Batch(hello=Hello(protocol_version=99))], "client speaks protocol 99"),
        (
            [Batch(hello=Hello(protocol_version=1, jaxlib_version="0.12.999"))],
            "client has jaxlib 0.12.999, which is newer than the server's 0.",
        ),
        ([HELLO, Batch(sequence=3)], "sequence 3, but 0 commands"),
        ([HELLO, Batch(commands=[UPLOAD])], "claims more data"),
        ([HELLO, Batch(data=bytes(16), commands=[UPLOAD, UPLOAD])], "id 1 is already in use"),
        ([HELLO, Batch(commands=[Command(id=1)])], "does not know one of the commands"),
        ([HELLO, b"\xff\xff"], "not a valid Batch"),
    ],
)
def test_an_ambiguous_stream_ends_that_session_alone(server, client, frames, message):
    kept = client.put(7)
    encoded = [frame if isinstance(frame, bytes) else frame.SerializeToString() for frame in frames]
    token = [("authorization", f"Bearer {server.parsed.token}")]
    with grpc.insecure_channel(str(server.parsed)) as channel, pytest.raises(grpc.RpcError) as end:
        list(channel.stream_stream("/outboard.v1.Outboard/Session")(iter(encoded), metadata=token))
    assert message in end.value.details()
    assert client.get(kept) == [7]


def test_a_half_sent_upload_is_dropped_with_its_id(server, client):
    def held():
        return server.session(client.stream.welcome.session_id).tensors

    id = client.make(more_size=8, upload={"spec": PAIR})
    eventually(lambda: held() == 1)
    client.stream.release(id)
    eventually(lambda: held() == 0)
