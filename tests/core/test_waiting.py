"""Work that waits or is stuck: what it may hold up, and how much memory it may keep."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.experimental import io_callback

import outboard
from outboard_proto.v1.outboard_pb2 import Command
from outboard_server.session.window import MAX_WEIGHT
from processes import device_process
from remote_jax import using
from robustness.raw import RawClient, spec
from robustness.steering import CAPACITY, MIB, SteeredServer
from servers import REPOSITORY, Server, eventually, search_path

PATIENCE = 30


@pytest.fixture(scope="module")
def _steered(tmp_path_factory):
    with SteeredServer(tmp_path_factory.mktemp("steered")) as server:
        yield server


@pytest.fixture
def steered(_steered):
    yield _steered
    eventually(lambda: not (status := _steered.status()).sessions and not status.bytes_in_use)


@pytest.fixture
def s(steered):
    with outboard.connect(steered.address) as session:
        yield session


@pytest.fixture
def pool():
    """It does not wait for its threads, so that a test that fails does not hang."""
    pool = ThreadPoolExecutor(4)
    yield pool
    pool.shutdown(wait=False)


@contextlib.contextmanager
def stuck(server, session, x):
    """Yields `x[0] + 1`, from a program that runs until the block ends."""

    def held(x):
        return x[0] + 1

    with server.gate("held") as gate:
        result = session.function(held, x.spec)(x)
        gate.await_arrival()
        yield result


def endless(x):
    """Give it 64 x 64 or more, since the CPU runs a smaller program within its launch."""
    return jax.lax.while_loop(lambda x: x[0, 0] < 5, lambda x: jax.numpy.tanh(x @ x), x)


def ones(size):
    return np.ones(size // 4, np.float32)


def test_refused_commands_leave_nothing_with_the_tensor_that_they_named(tmp_path):
    env = {"PYTHONPATH": search_path(REPOSITORY / "tests")}
    with (
        Server(tmp_path, "--ffi", "robustness.low_limits", env=env) as server,
        contextlib.closing(RawClient(server.address)) as client,
    ):
        pending = client.make(declare={"spec": spec(1)})
        waits = [client.ask_later(wait={"tensor": pending}) for _ in range(50)]
        run = {"operation": {"op": {"name": "Neg"}}, "inputs": [pending]}

        def memory_after(count):
            last = client.make(op={"run": run})
            for _ in range(count):
                released, last = last, client.stream.new_ids()
                client.stream.send(Command(id=last, op={"run": run}, release=[released]))
            with pytest.raises(outboard.ResourceExhausted, match="limit of 50 commands"):
                client.get(last)
            return device_process(server).memory_info().rss

        before = memory_after(5000)
        assert memory_after(20_000) - before < 6 * MIB
        client.ask(np.int32([1]), attach={"tensor": pending, "spec": spec(1)})
        assert all(each.wait().HasField("done") for each in waits)


@pytest.mark.parametrize("inputs_come_late", [False, True])
def test_work_that_waits_for_one_device_holds_up_none_for_another(
    steered, s, pool, inputs_come_late
):
    length = 3 + inputs_come_late  # a program that is known to be brief would not wait
    with outboard.connect(steered.token(f"hog of {length}")) as hog:
        with stuck(steered, hog, hog.tensor([1.0])):
            gate = s.pending("float32", [length])
            if not inputs_come_late:
                gate.attach(np.ones(length, np.float32))
            elsewhere = gate.to(1)
            first = gate * gate
            if not inputs_come_late:
                eventually(lambda: steered.session(s.id).waits_for == "device")
            second = pool.submit(lambda: elsewhere + elsewhere).result(PATIENCE)
            if inputs_come_late:
                gate.attach(np.ones(length, np.float32))
                eventually(lambda: steered.session(s.id).waits_for == "device")
            assert pool.submit(second.numpy).result(PATIENCE).tolist() == [2] * length
            assert steered.session(s.id).waits_for == "device"
        assert first.numpy().tolist() == [1] * length


def test_an_evicted_sessions_arrays_count_until_its_program_ends(steered, s, pool):
    with contextlib.suppress(outboard.Aborted), outboard.connect(steered.address) as evicted:
        spare = evicted.tensor(ones(8 * MIB))
        spare.wait()
        with stuck(steered, evicted, evicted.tensor(ones(40 * MIB))):
            steered.evict(evicted.id)
            eventually(lambda: not steered.session(evicted.id))
            assert steered.status().bytes_in_use // MIB == 40
            upload = pool.submit(lambda: s.tensor(ones(32 * MIB)).numpy())
            eventually(lambda: upload.done() or steered.session(s.id).waits_for == "memory")
            assert (upload.done(), steered.status().bytes_in_use // MIB) == (False, 40)
    assert upload.result(PATIENCE).sum() == 8 * MIB


def test_an_evicted_sessions_arrays_count_while_xla_runs_its_program(own_server):
    """Here the launch has returned and let go of its inputs, so only XLA still has them."""
    with using(own_server) as stream:
        x, _spare = jax.block_until_ready(jax.device_put([ones(40 * MIB), ones(8 * MIB)]))
        before, id = own_server.status().executions, stream.welcome.session_id
        _result = jax.jit(lambda x: endless(x[:4096].reshape(64, 64)))(x)
        eventually(lambda: own_server.status().executions > before)
        jax.device_put(np.int32(0)).block_until_ready()  # so the launch has been dispatched
        own_server.evict(id)
        eventually(lambda: not own_server.session(id))
        assert own_server.status().bytes_in_use // MIB == 40


def test_a_checked_ops_outputs_count_while_its_check_is_read(steered):
    address = steered.token("checking", memory=24 * MIB)
    with outboard.connect(address) as s:
        x = s.tensor(ones(8 * MIB))
        s.run("CheckNumerics", x, message="x").wait()  # the first call waits, to hear its cost
        with steered.gate("read") as gate:
            checked = s.run("CheckNumerics", x, message="x")
            gate.await_arrival()
            assert steered.session(s.id).bytes_in_use // MIB == 16
            with pytest.raises(outboard.ResourceExhausted, match=r"holds 16\.0 MiB"):
                s.tensor(ones(12 * MIB)).wait()
        assert checked.numpy().sum() == 2 * MIB
        assert steered.session(s.id).bytes_in_use // MIB == 16


@pytest.mark.parametrize("size", [4, 4 * MIB])
def test_a_finished_array_is_fetched_past_a_fetch_of_one_that_is_stuck(steered, size):
    values = np.arange(size // 4, dtype=np.int32)
    with contextlib.closing(RawClient(steered.address)) as client, steered.gate("Neg") as gate:
        x = client.put(values)
        square, negative = (
            {"run": {"operation": {"op": {"name": name}}, "inputs": [x]}}
            for name in ("Square", "Neg")
        )
        client.ask(wait={"tensor": (finished := client.make(op=square))})
        unfinished = client.ask_later(fetch={"tensor": client.make(op=negative)})
        gate.await_arrival()
        fetched = client.ask_later(fetch={"tensor": finished})
        fetched.wait_unobserved(PATIENCE)
        gate.open()
        unfinished.wait()
    np.testing.assert_array_equal(np.frombuffer(fetched.data, np.int32), values * values)
    np.testing.assert_array_equal(np.frombuffer(unfinished.data, np.int32), -values)


@pytest.mark.parametrize("cause", ["callback", "loop"])
def test_jax_fetches_a_finished_array_while_a_program_is_stuck(own_server, pool, cause):
    release = threading.Event()

    @jax.jit
    def program(x):
        if cause == "callback":
            return io_callback(lambda x: release.wait() and x, x, x)
        return endless(x)

    with using(own_server) as stream:
        finished = [(jax.device_put(ones(size)) + 1).block_until_ready() for size in (4, 4 * MIB)]
        before = own_server.status().executions
        try:
            (unfinished := program(np.ones((64, 64), np.float32))).copy_to_host_async()
            eventually(lambda: own_server.status().executions > before)
            for array in finished:
                assert (pool.submit(np.asarray, array).result(PATIENCE) == 2).all()
            assert own_server.session(stream.welcome.session_id).queued == 1
        finally:
            release.set()
        if cause == "callback":
            assert (np.asarray(unfinished) == 1).all()


def test_a_pending_tensor_lets_no_loop_run_ahead_without_bound(steered, s, pool):
    steps, late = 2 * MAX_WEIGHT, s.pending("float32", [])

    def loop(total):
        for _ in range(steps):
            total = total + 1
        return total

    (s.tensor(0.0) + 1).wait()
    with stuck(steered, s, s.tensor([1.0])) as first:
        looping = pool.submit(loop, first)
        eventually(lambda: steered.session(s.id).queued > MAX_WEIGHT - 8)
        assert max(steered.session(s.id).queued for _ in range(20)) <= MAX_WEIGHT
        assert not looping.done()
    total = looping.result(PATIENCE) + late
    late.attach(5)
    assert total.numpy() == 2 + steps + 5


def test_a_pending_tensor_lets_no_uploads_pile_up(steered, s, pool):
    steps, late, batch = 100, s.pending("float32", []), ones(MIB)

    def loop(total):
        for _ in range(steps):
            total = total + s.tensor(batch)
        return total

    with stuck(steered, s, s.tensor([1.0])) as first:
        looping = pool.submit(loop, first)
        bound = CAPACITY // 4
        eventually(lambda: steered.session(s.id).bytes_in_use >= bound)
        with pytest.raises(AssertionError):  # a slow machine could only miss a fault
            eventually(lambda: steered.session(s.id).bytes_in_use > bound + 3 * MIB, 0.5)
        assert not looping.done()
    total = looping.result(PATIENCE) + late
    late.attach(5)
    assert (total.numpy() == 2 + steps + 5).all()


def test_the_bound_never_stops_the_loop_that_has_yet_to_attach_the_tensor(s, pool):
    def loop():
        total = late = s.pending("float32", [])
        for _ in range(2 * MAX_WEIGHT):
            total = total + 1
        late.attach(5)
        return total.numpy()

    assert pool.submit(loop).result(PATIENCE) == 5 + 2 * MAX_WEIGHT
