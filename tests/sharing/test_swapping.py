"""A device that its clients overfill."""

import contextlib
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import outboard
from processes import device_process
from remote_jax import using
from robustness.visiting import swap_files
from servers import Server, eventually

MIB = 1 << 20
DEVICE = 40 * MIB


@pytest.fixture(scope="module", params=["0", "20MiB"], ids=["disk", "memory-then-disk"])
def small(request, tmp_path_factory):
    arguments = ("--device-memory", DEVICE, "--swap-memory", request.param)
    with Server(tmp_path_factory.mktemp("small"), *arguments) as server:
        yield server
        eventually(lambda: not server.status().sessions)
        status = server.status()
        assert (status.bytes_in_use, status.bytes_swapped) == (0, 0)
        eventually(lambda: not swap_files(server))
        assert "Traceback" not in server.log.read_text()


def noise(mebibytes, seed=0):
    return np.random.default_rng(seed).integers(0, 1 << 30, mebibytes * MIB // 4, np.int32)


@contextlib.contextmanager
def crowding(server, mebibytes=39):
    with outboard.connect(server.address) as s:
        (held := s.tensor(noise(mebibytes))).wait()
        yield held


def test_the_longest_idle_session_goes_and_comes_back(small):
    with contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(outboard.connect(small.address)) for _ in range(3)]
        tensors = []
        for seed, s in enumerate(sessions):
            tensors.append(s.tensor(noise(16, seed)))
            tensors[-1].wait()
        swapped = [small.session(s.id).bytes_swapped for s in sessions]
        assert swapped == [16 * MIB, 0, 0]
        np.testing.assert_array_equal(tensors[0].numpy(), noise(16, 0))  # read where it lies
        assert sessions[0].run("Max", tensors[0]).numpy() == noise(16, 0).max()
        assert [small.session(s.id).bytes_swapped for s in sessions] == [0, 16 * MIB, 0]
        assert small.status().bytes_in_use <= DEVICE


def test_every_kind_of_array_comes_back_bit_for_bit(small):
    bits = noise(1).view(np.uint8)
    hosts = [
        bits.view(np.float32),  # NaNs of every payload
        bits.view(ml_dtypes.bfloat16),
        bits.view(np.complex64),
        (bits & 7).astype(ml_dtypes.int4),
        bits > 100,
    ]
    matrix = np.arange(512 * 1024, dtype=np.float32).reshape(512, 1024)
    with using(small) as stream:
        arrays = [jax.device_put(host) for host in hosts]
        sharding = arrays[0].sharding
        columns = jax.device_put(matrix, Format(Layout((1, 0)), sharding))
        jax.block_until_ready([arrays, columns])
        with crowding(small, 40):
            assert small.session(stream.welcome.session_id).bytes_in_use == 0
        for host, array in zip(
            hosts, jax.jit(lambda xs: xs, donate_argnums=0)(arrays), strict=True
        ):
            assert np.asarray(array).tobytes() == host.tobytes()
        np.testing.assert_array_equal(columns[3], matrix[3])


def test_four_clients_that_each_hold_two_fifths_all_finish(small):
    together = threading.Barrier(4)

    def train(seed):
        with outboard.connect(small.address) as s:
            weights = [s.variable(value=part) for part in np.split(noise(16, seed), 8)]
            together.wait()
            for _ in range(12):
                for each in weights:
                    each.assign(each + 1)
                s.sync()
                assert small.status().bytes_in_use <= DEVICE
            return np.concatenate([each.numpy() for each in weights])

    with ThreadPoolExecutor(4) as pool:
        for seed, result in enumerate(pool.map(train, range(4))):
            np.testing.assert_array_equal(result, noise(16, seed) + 12)


def test_a_busy_jax_client_keeps_its_donated_state_through_swaps(small):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)

    def disturb():
        for _ in range(4):
            with crowding(small, 30):
                pass

    with using(small), ThreadPoolExecutor(1) as pool:
        state, count, other = jax.device_put(noise(24)), 0, pool.submit(disturb)
        while not other.done():
            state, count = step(state).block_until_ready(), count + 1
        other.result()
        np.testing.assert_array_equal(state, noise(24) + count)


def test_published_arrays_are_swapped_too(small):
    with using(small):
        outboard.publish("model", jax.device_put(noise(20)))
        attached = outboard.attach("model")
        with crowding(small):
            assert small.status().bytes_swapped == 20 * MIB
        assert int(attached.max()) == noise(20).max()
        assert small.status().bytes_swapped == 0
        outboard.unpublish("model")


def test_one_session_cannot_hold_more_than_the_device(small):
    with using(small):
        kept = jax.device_put(noise(30))
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"30.0 MiB of the device's 40.0 MiB"):
            kept + 1


def test_a_client_that_reads_no_replies_can_still_be_swapped(small):
    code = """
        import os, signal, jax, numpy as np
        arrays = [jax.device_put(np.ones(1 << 18, np.int8)) for _ in range(120)]
        jax.block_until_ready(arrays)
        for array in arrays:
            array.copy_to_host_async()
        print("asked")
        os.kill(os.getpid(), signal.SIGSTOP)
    """
    with small.start(code) as frozen:
        assert frozen.stdout.readline() == "asked\n"
        with crowding(small) as held:
            assert held.numpy()[0] == noise(39)[0]


def test_a_full_disk_is_a_clear_error_that_loses_nothing(tmp_path):
    grow = jax.jit(lambda x: (x + 1, jnp.tile(x, 16)), donate_argnums=0)
    with Server(tmp_path, "--device-memory", DEVICE, "--swap-memory", 0) as server, using(server):
        state = jax.device_put(noise(1))
        with crowding(server, 30) as idle:
            process = device_process(server)
            process.rlimit(resource.RLIMIT_FSIZE, (MIB, resource.RLIM_INFINITY))
            with pytest.raises(jax.errors.JaxRuntimeError, match=r"EXHAUSTED.*to its disk"):
                grow(state)
            assert not swap_files(server)
            np.testing.assert_array_equal(idle.numpy(), noise(30))
            process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            np.testing.assert_array_equal(grow(state)[0], noise(1) + 1)
