"""Effects happen in the order of their sending, and still happen if their client then leaves."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import jax
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import outboard
from outboard_proto import framing
from outboard_proto.v1.operations_pb2 import Access
from outboard_proto.v1.outboard_pb2 import Batch, Command, Hello
from remote_jax import using
from robustness.raw import RawClient, spec
from robustness.steering import SteeredServer
from servers import eventually

PATIENCE = 30


@pytest.fixture(scope="module")
def steered(tmp_path_factory):
    with SteeredServer(tmp_path_factory.mktemp("steered")) as server:
        yield server


def calling(callback):
    """With no token between its runs, so that only the server keeps them in order."""
    return jax.jit(lambda x: (io_callback(lambda _: callback(), None, x.sum()), x + 1)[1])


@pytest.mark.parametrize("first", ["sharded", "unsharded"])
@pytest.mark.parametrize("waits_for", ["its input", "its callback"])
def test_one_threads_sharded_and_unsharded_callbacks_run_in_order(steered, first, waits_for):
    seen, release = [], threading.Event()

    def hold():
        assert release.wait(PATIENCE)

    def note_first():
        if waits_for == "its callback":
            hold()
        seen.append("first")

    with using(steered), ThreadPoolExecutor(1) as holder, ThreadPoolExecutor(1) as bystander:
        everywhere = NamedSharding(Mesh(jax.devices(), ["d"]), PartitionSpec("d"))
        places = [everywhere, jax.devices()[0]][:: 1 if first == "sharded" else -1]
        x, y = (jax.device_put(np.arange(4), place) for place in places)
        alone = jax.device_put(np.arange(4), jax.devices()[0])
        try:
            if waits_for == "its input":
                x = holder.submit(calling(hold), x).result()
            results = calling(note_first)(x), calling(lambda: seen.append("second"))(y)
            # It is sent after both, so a server that would let the second start has done so.
            other = calling(lambda: seen.append("other"))
            bystander.submit(lambda: other(alone).block_until_ready()).result(PATIENCE)
            assert seen == ["other"]
        finally:
            release.set()
        jax.block_until_ready(results)
        assert seen == ["other", "first", "second"]


def updates(name):
    """Commands that add -5 to 5 three times, once `Neg` has run, and a promise nobody keeps."""

    def update(id, action, input):
        access = {"variable": 1, "action": action}
        return Command(id=id, op={"run": {"operation": {"access": access}, "inputs": [input]}})

    return [
        Command(id=1, op={"open_variable": {"name": name, "spec": spec()}}),
        Command(id=2, upload={"spec": spec()}, data_size=4),
        update(3, Access.ACTION_ASSIGN, 2),
        Command(id=4, op={"run": {"operation": {"op": {"name": "Neg"}}, "inputs": [2]}}),
        Command(id=5, declare={"spec": spec()}),
        update(6, Access.ACTION_ASSIGN_ADD, 5),
        *(update(id, Access.ACTION_ASSIGN_ADD, 4) for id in (7, 8, 9)),
    ]


def await_goodbye(server):
    """The server gives up on the promise when it hears that the client has left."""
    eventually(lambda: all(each.tensors < 3 for each in server.status().sessions))


def final_value(server, name):
    eventually(lambda: not server.status().sessions)
    with outboard.connect(server.address) as s:
        value = (variable := s.variable(name)).numpy()
        variable.delete()
        return value


def test_waiting_updates_take_effect_after_a_clean_close(steered):
    eventually(lambda: not steered.status().sessions)
    with (
        ThreadPoolExecutor(1) as pool,
        steered.gate("Neg") as gate,
        contextlib.closing(RawClient(steered.address)) as client,
    ):
        client.stream.new_ids(16)
        for command in updates("closed"):
            client.stream.send(command, [np.array(5, np.int32)] if command.data_size else [])
        gate.await_arrival()
        client.catch_up()
        pool.submit(client.close)
        await_goodbye(steered)
    assert final_value(steered, "closed") == -10


def test_waiting_updates_take_effect_after_a_half_close(steered):
    eventually(lambda: not steered.status().sessions)
    frames = [
        framing.encode(Batch(hello=Hello(protocol_version=1))),
        framing.encode(Batch(commands=updates("half")), [np.int32(5).tobytes()]),
    ]
    with grpc.insecure_channel(str(steered.parsed)) as channel:
        with steered.gate("Neg") as gate:
            call = channel.stream_stream("/outboard.v1.Outboard/Session")(
                iter(frames), metadata=[("authorization", f"Bearer {steered.parsed.token}")]
            )
            gate.await_arrival()
            await_goodbye(steered)
            assert not call.done()  # so its end says that the updates are in
        list(call)
        assert call.code() == grpc.StatusCode.OK
    assert final_value(steered, "half") == -10
