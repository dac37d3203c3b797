"""XLA finds no memory where the ledger sees some, as on a GPU whose memory is scattered."""

import itertools

import jax
import numpy as np
import pytest
from jax.experimental import io_callback

import outboard
from remote_jax import using
from robustness.steering import MIB, SteeredServer
from servers import eventually

VALUES = np.arange(4, dtype=np.int32)
IDLE = np.arange(2 * MIB, dtype=np.int32)
numbers = itertools.count(1)


@pytest.fixture(scope="module")
def steered(tmp_path_factory):
    with SteeredServer(tmp_path_factory.mktemp("steered")) as server, using(server):
        yield server


@pytest.fixture
def neighbour(steered):
    """Says how much of its 24 MiB is swapped out. Its arrays must survive."""
    with outboard.connect(steered.token(f"idler{next(numbers)}")) as s:
        held = [s.tensor(IDLE + number) for number in range(3)]
        for tensor in held:
            tensor.wait()
        yield lambda: steered.session(s.id).bytes_swapped
        for number, tensor in enumerate(held):
            np.testing.assert_array_equal(tensor.numpy(), IDLE + number)
    eventually(lambda: not steered.session(s.id))


def adding(**options):
    """A number, and a program that adds it and that the server has never seen."""
    number = next(numbers)
    return number, jax.jit(lambda x: x + number, **options)


def refused(step):
    return pytest.raises(jax.errors.JaxRuntimeError, match=f"RESOURCE_EXHAUSTED.*in the {step}")


@pytest.mark.parametrize("step", ["launch", "compile"])
@pytest.mark.parametrize(("above", "moved"), [(20 * MIB, 8 * MIB), (MIB, 24 * MIB)])
def test_room_is_made_and_no_more_than_it_takes(steered, neighbour, step, above, moved):
    (number, add), x = adding(), jax.device_put(VALUES)
    with steered.out_of_memory(step, above) as attempts:
        assert add(x).tolist() == (VALUES + number).tolist()
        assert attempts() > 1
    assert moved <= neighbour() <= 2 * moved


@pytest.mark.parametrize("step", ["launch", "compile"])
def test_the_op_api_gets_room_too(steered, neighbour, step):
    with outboard.connect(steered.address) as s, steered.out_of_memory(step, MIB):
        x = s.tensor(np.ones(length := next(numbers), np.int32))
        assert (x + x).numpy().tolist() == [2] * length
    assert neighbour() == 24 * MIB


@pytest.mark.parametrize("donated", [(), (0,)], ids=["keeping", "donating"])
def test_a_loop_that_is_refused_midway_loses_no_step(steered, neighbour, donated):
    (number, add), x = adding(donate_argnums=donated), jax.device_put(VALUES)
    for _ in range(10):  # so that it is known to be brief
        x = add(x).block_until_ready()
    with steered.out_of_memory("launch", MIB):
        for _ in range(10):
            x = add(x)
        assert x.tolist() == (VALUES + 20 * number).tolist()
    assert neighbour() == 24 * MIB


def test_an_update_that_is_tried_again_counts_once(steered, neighbour):
    with outboard.connect(steered.address) as s:
        total = s.variable(value=VALUES)
        with steered.out_of_memory("launch", MIB):
            for _ in range(3):
                total.assign_add(VALUES)
            assert total.numpy().tolist() == (4 * VALUES).tolist()
    assert neighbour() == 24 * MIB


@pytest.mark.parametrize("runs_before", [0, 10])
def test_a_launch_whose_donated_input_is_gone_is_not_tried_again(steered, neighbour, runs_before):
    (number, add), x = adding(donate_argnums=0), jax.device_put(VALUES)
    for _ in range(runs_before):
        x = add(x).block_until_ready()
    with steered.out_of_memory("donation", MIB) as attempts:
        with refused("donation"):
            np.asarray(add(x))
        assert (attempts(), neighbour()) == (1, 0)
    assert add(jax.device_put(VALUES)).tolist() == (VALUES + number).tolist()


def test_a_callback_runs_once_whenever_memory_runs_out(steered, neighbour):
    seen, x = [], jax.device_put(np.int32(7))
    note = jax.jit(lambda x: io_callback(lambda v: seen.append(int(v)) or v, x, x))
    with steered.out_of_memory("results", MIB), refused("results"):
        np.asarray(note(x))
    assert (seen, neighbour()) == ([7], 0)
    with steered.out_of_memory("launch", MIB):
        assert int(note(x)) == 7
    assert (seen, neighbour()) == ([7, 7], 24 * MIB)


@pytest.mark.parametrize("step", ["launch", "compile"])
def test_if_no_room_helps_the_caller_hears_and_goes_on(steered, neighbour, step):
    (number, add), x = adding(), jax.device_put(VALUES)
    with steered.out_of_memory(step) as attempts:
        with refused(step):
            np.asarray(add(x))
        assert 1 < attempts() <= 3
    assert add(x).tolist() == (VALUES + number).tolist()
