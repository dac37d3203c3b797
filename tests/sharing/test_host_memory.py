"""Quotas count what scalars and constants take of the server's host, and it is given back."""

import contextlib
import itertools

import jax
import numpy as np
import pytest

import outboard
from processes import device_process
from remote_jax import using
from robustness.visiting import assert_empty
from servers import Server, eventually

MIB = 1 << 20
SLACK = 24 * MIB
"""Threads, buffers of the transport, and what the allocator keeps."""
COPIES = 7
"""Of a constant: in its loaded program, its text, its serialized form, and on their way."""
REFUSALS = (outboard.ResourceExhausted, jax.errors.JaxRuntimeError, ValueError)
"""jit's fast path raises a runtime's error as ValueError."""
numbers = itertools.count()


def _warmed(folder):
    """A server that has loaded what any first program loads."""
    with Server(folder) as server:
        with using(server), outboard.connect(server.address) as s:
            assert int(jax.device_put(np.int32(1)) + 1) == (s.tensor(1) + 1).numpy()
        yield server
        assert_empty(server)


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    yield from _warmed(tmp_path_factory.mktemp("warm"))


@pytest.fixture
def fresh(tmp_path):
    """Its allocator has kept nothing of earlier tests, which would hide what it keeps now."""
    yield from _warmed(tmp_path)


def memory(server):
    return device_process(server).memory_info().rss


def fill(make, most):
    """Keeps what `make` returns until a quota refuses, which it must do before `most`."""
    held = []
    with pytest.raises(REFUSALS, match=r"holds .* of its quota"):
        for number in range(most):
            held.append(make(number))
    return held


def assert_has_its_whole_quota(server, address, quota):
    eventually(lambda: not server.status().sessions)
    with outboard.connect(address) as s:
        s.tensor(np.zeros(quota, np.uint8)).wait()


@contextlib.contextmanager
def jax_uploads(address):
    with using(address):
        yield lambda number: jax.device_put(np.int32(number))


@contextlib.contextmanager
def jax_outputs(address):
    with using(address):
        step, last = jax.jit(lambda x: x + 1), jax.device_put(np.int32(-1))

        def make(_):
            nonlocal last
            return (last := step(last))

        yield make


@contextlib.contextmanager
def op_uploads(address):
    with outboard.connect(address) as s:
        yield lambda number: s.tensor(np.array(number, np.int32))


@contextlib.contextmanager
def op_outputs(address):
    with outboard.connect(address) as s:
        last = s.tensor(-1)

        def make(_):
            nonlocal last
            return (last := last + 1)

        yield make


@pytest.mark.parametrize("scalars", [jax_uploads, jax_outputs, op_uploads, op_outputs])
@pytest.mark.parametrize("quota", [MIB, pytest.param(16 * MIB, marks=pytest.mark.slow)])
def test_very_many_scalars_fill_a_quota(warm, scalars, quota):
    address, before = warm.token(f"user{next(numbers)}", memory=quota), memory(warm)
    with scalars(address) as make:
        held = fill(make, most=quota // 64)
        assert memory(warm) - before < 2 * quota + SLACK
        assert len(held) > quota // 512  # a list of losses stays cheap
        for position in (0, len(held) // 2, len(held) - 1):
            assert int(held[position]) == position
    assert_has_its_whole_quota(warm, address, quota)
    eventually(lambda: memory(warm) - before < SLACK)


@contextlib.contextmanager
def jax_constants(address):
    def close_over(constant):
        function = jax.jit(lambda x: (x * constant).sum())
        return function, float(function(np.float32(1)))

    with using(address):
        yield close_over


@contextlib.contextmanager
def op_constants(address):
    def close_over(constant):
        scalar = outboard.TensorSpec([], "float32")
        function = s.function(lambda x: s.run("Sum", x * constant, axis=0), scalar)
        return function, float(function(np.float32(1)))

    with outboard.connect(address) as s:
        yield close_over


def constant(size):
    """Of zeros and ones, and unlike any other, so that no cache has its program."""
    return np.random.default_rng(next(numbers)).integers(0, 2, size // 4).astype(np.float32)


@pytest.mark.parametrize("constants", [jax_constants, op_constants])
def test_closed_over_constants_fill_a_quota_and_go_with_their_session(fresh, constants):
    quota, size = 16 * MIB, 3 * MIB
    address, before = fresh.token(f"user{next(numbers)}", memory=quota), memory(fresh)

    def make(_):
        function, total = close_over(values := constant(size))
        assert total == values.sum()
        return function

    with constants(address) as close_over:
        held = fill(make, most=quota // size + 2)
        assert len(held) >= 2
        assert memory(fresh) - before < COPIES * quota + SLACK
    assert_has_its_whole_quota(fresh, address, quota)
    eventually(lambda: memory(fresh) - before < SLACK)
