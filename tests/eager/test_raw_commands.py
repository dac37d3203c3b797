"""The op commands as another client may send them, rightly or wrongly."""

import contextlib
import itertools

import numpy as np
import pytest

from outboard.wire.stream import CommandStream
from outboard_proto import errors
from outboard_proto.errors import InvalidArgument, NotFound, ResourceExhausted
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.outboard_pb2 import Command

SCALAR = TensorSpec([]).to_wire()


class Client:
    def __init__(self, server):
        self.stream = CommandStream(server.address)

    def tell(self, id=None, **request):
        id = self.stream.new_ids(8) if id is None else id
        self.stream.send(Command(id=id, op=request))
        return id

    def ask(self, id=0, **request):
        return self.stream.request(Command(id=id, op=request))[0]

    def put(self, value):
        id = self.stream.new_ids()
        self.stream.send(Command(id=id, upload={"spec": SCALAR}), [np.array(value, "float32")])
        return id

    def run(self, *inputs, **operation):
        return self.tell(run={"operation": operation, "inputs": inputs})

    def get(self, id):
        return np.frombuffer(self.stream.request(Command(fetch={"tensor": id}))[1], "float32")[0]

    def trace(self, name):
        trace = self.tell(begin_trace={})
        self.tell(0, trace_step={"trace": trace, "parameter": SCALAR})
        node = {"operation": {"op": {"name": name}}, "inputs": [0]}
        self.tell(0, trace_step={"trace": trace, "node": node})
        return trace

    def function(self, op, id=0, **finish):
        step = {"trace": self.trace(op), "finish": {"outputs": [1]} | finish}
        return self.ask(id, trace_step=step).id


@pytest.fixture
def client(server):
    client = Client(server)
    with contextlib.closing(client.stream):
        yield client


def with_attribute(value, name="LeakyRelu", key="alpha"):
    return {"op": {"name": name, "attributes": {key: value}}}


def gradient(name, outputs, inputs):
    return {"gradient": {"forward": {"op": {"name": name}}, "outputs": outputs, "inputs": inputs}}


NEG = {"op": {"name": "Neg"}}
DEEP = NEG
for _ in range(30):
    DEEP = {"gradient": {"forward": DEEP}}


@pytest.mark.parametrize(
    ("operation", "count", "error", "pattern"),
    [
        ({}, 1, InvalidArgument, "must be an op"),
        ({"op": {"name": "x" * 10**6}}, 1, NotFound, "no op 'xxx"),
        (NEG, 2, InvalidArgument, "2 were given"),
        (NEG | {"device": 99}, 1, InvalidArgument, "no device 99"),
        (NEG | {"output_count": 2**32 - 1}, 1, InvalidArgument, "has 1 outputs"),
        (NEG | {"record": True}, 1, InvalidArgument, "only a function"),
        ({"function": 12345}, 1, NotFound, "no function has id 12345"),
        ({"access": {"variable": 1}}, 0, NotFound, "no variable has id 1"),
        (with_attribute({}), 1, InvalidArgument, "'alpha': it has no value"),
        (with_attribute({"dtype": 999}), 1, InvalidArgument, "999 is not"),
        (with_attribute({"shape": {"lengths": [2**62, 4]}}), 1, InvalidArgument, "2\\^63"),
        (with_attribute({"tensor": {"spec": SCALAR}}), 1, InvalidArgument, "takes 4 bytes"),
        (with_attribute({"list": {"items": [{"real": 1}]}}), 1, InvalidArgument, "of type float"),
        (gradient("Neg", [0], [1]), 2, InvalidArgument, "inputs below 1"),
        (gradient("Neg", [3], [0]), 2, InvalidArgument, "distinct outputs"),
        (gradient("Neg", [0] * 5, [0]), 2, InvalidArgument, "were given"),
        (gradient("StopGradient", [0], [0]), 2, InvalidArgument, "unconnected"),
        (DEEP, 1, ResourceExhausted, "nest at most"),
    ],
    ids=itertools.count(),
)
def test_a_bad_run_fails_its_output_alone(client, operation, count, error, pattern):
    x = client.put(2)
    bad = client.tell(1 << 20, run={"operation": operation, "inputs": [x] * count})
    with pytest.raises(error, match=pattern):
        client.get(bad)
    assert client.get(client.run(x, **NEG)) == -2


def test_a_missing_input_is_named(client):
    with pytest.raises(NotFound, match="no tensor has id 777"):
        client.get(client.run(777, **NEG))


def test_a_reused_id_runs_its_new_function(client):
    x, id = client.put(3), client.function("Neg")
    assert [client.get(client.run(x, function=id)) for _ in range(2)] == [-3, -3]
    client.stream.release(id)
    with pytest.raises(NotFound):
        client.get(client.run(x, function=id))
    client.function("Square", id)
    assert client.get(client.run(x, function=id)) == 9


def test_bad_traces_are_refused(client):
    handle = client.tell(open_variable={"spec": SCALAR})
    for finish, pattern in [
        ({"outputs": [9]}, "no tensor 9"),
        ({"variables": [{"variable": handle, "parameter": 1}]}, "parameter of its own"),
        ({"variables": [{"variable": handle}] * 2}, "twice"),
        ({"name": "x" * 2000}, "at most 1024"),
    ]:
        with pytest.raises(InvalidArgument, match=pattern):
            client.function("Neg", **finish)
    with pytest.raises(NotFound, match="no op 'Nope'"):
        client.function("Nope")  # the step had no reply, so it fails the next
    with pytest.raises(NotFound, match="no trace"):
        client.ask(trace_step={"trace": handle, "parameter": SCALAR})
    for _ in range(64):
        client.tell(begin_trace={})
    with pytest.raises(ResourceExhausted, match="64 traces"):
        client.function("Neg")


def test_a_bad_handle_fails_its_accesses(client):
    handle = client.tell(open_variable={"name": "x" * 2000, "spec": SCALAR})
    with pytest.raises(InvalidArgument, match="at most 1024"):
        client.get(client.run(access={"variable": handle}))
    client.run(client.put(1), access={"variable": handle, "action": 1})
    (failure,) = client.ask(sync={}).op.failures
    assert "at most 1024" in failure.message


def test_a_variables_buffer_is_never_donated(client):
    handle, x = client.tell(open_variable={"spec": SCALAR}), client.put(3)
    client.run(x, access={"variable": handle, "action": 1})
    code = b"""func.func @main(%a: tensor<f32> {tf.aliasing_output = 0 : i32}) -> tensor<f32> {
      %b = stablehlo.negate %a : tensor<f32>
      return %b : tensor<f32> }"""
    executable = client.stream.request(Command(compile={}), [np.frombuffer(code, "uint8")])[0].id
    for donated in (x, client.run(access={"variable": handle})):
        result = client.stream.new_ids()
        client.stream.send(
            Command(id=result, execute={"executable": executable, "inputs": [donated]})
        )
        assert client.get(result) == -3
    assert client.get(client.run(access={"variable": handle})) == 3


def test_an_id_in_use_ends_the_session(client):
    with pytest.raises(errors.InvalidArgument, match="already in use"):
        client.tell(client.tell(begin_trace={}), begin_trace={})
        client.ask(sync={})
