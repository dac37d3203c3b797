"""Arrays of every type and shape go to the server and come back bit for bit."""

import gc

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from outboard_proto.framing import CHUNK_BYTES
from remote_jax import assert_same_as_local, is_remote
from servers import eventually

pytestmark = pytest.mark.usefixtures("remote")

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "bfloat16", "complex64", "complex128"),
    *("float8_e5m2", "float8_e4m3fn", "float8_e4m3", "float8_e3m4", "float8_e8m0fnu"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3b11fnuz"),
    *("int4", "uint4", "int2", "uint2", "float4_e2m1fn"),
]
if "float8_e5m3fnu" in [dtype.name for dtype in jax._src.dtypes._jax_types]:
    DTYPES.append("float8_e5m3fnu")


def values(name, shape):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    low, high = {"int2": (-2, 2), "uint2": (0, 4), "int4": (-8, 8), "bool": (0, 2)}.get(
        name, (1, 7)
    )
    return np.random.default_rng(0).integers(low, high, shape).astype(np.float32).astype(dtype)


def assert_round_trip(array):
    remote = jax.device_put(array)
    assert is_remote(remote)
    fetched = np.asarray(remote)
    assert (fetched.dtype, fetched.shape) == (array.dtype, array.shape)
    assert fetched.tobytes() == array.tobytes()


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype(name):
    with jax.enable_x64(True):
        for shape in [(), (0,), (3, 0, 2), (7,), (3, 5)]:
            assert_round_trip(np.asarray(values(name, shape)))
        assert_round_trip(values(name, (5, 7)).T[::-1, ::2])
        assert_same_as_local(
            jax.jit(lambda x: (x.T, x.astype(jnp.complex64))), values(name, (3, 5))
        )


@settings(max_examples=150)
@given(st.data())
def test_any_view_of_an_array(data):
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    base = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    view = base.transpose(data.draw(st.permutations(range(base.ndim))))
    view = np.asarray(view[data.draw(arrays.basic_indices(view.shape, allow_newaxis=True))])
    assert_round_trip(view)
    assert_round_trip(np.broadcast_to(view, (2, *view.shape)))


@pytest.mark.parametrize("size", [CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 100_000_007])
def test_sizes_around_a_chunk_and_past_the_window(size):
    assert_round_trip(np.random.default_rng(size).integers(0, 256, size, np.uint8))


@pytest.mark.parametrize("shape", [(1500, 1100), (2, 700_000), (700_000, 2)])
def test_large_strided_arrays(shape):
    base = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    assert_round_trip(base.T)
    assert_round_trip(base[::-1, ::2])


@pytest.mark.parametrize("size", [1, 1000, 5_000_000])
def test_changing_an_array_after_device_put_changes_nothing(size):
    host, uploads = np.zeros(size, np.float32), []
    for value in range(8):
        host[:] = value
        uploads += [jax.device_put(host), jax.jit(lambda x: x + 0)(host)]
    host[:] = -1
    for index, upload in enumerate(uploads):
        assert (np.asarray(upload) == index // 2).all()


def test_arrays_move_between_the_local_cpu_and_the_server():
    cpu, server = jax.devices("client")[0], jax.devices()[0]
    there = jax.device_put(jax.device_put(np.arange(6.0, dtype="f4"), cpu), server)
    back = jax.device_put(there + 1, cpu)
    assert is_remote(there)
    assert not is_remote(back)
    np.testing.assert_array_equal(back, np.arange(1, 7))


def test_an_array_is_ready_once_it_has_been_waited_for_or_fetched():
    assert (jnp.ones(3) + 1).block_until_ready().is_ready()
    fetched = jnp.ones(3) + 2
    np.asarray(fetched)
    assert fetched.is_ready()


def test_dropped_arrays_are_freed_with_no_further_call(remote, server):
    def used():
        return server.session(remote.welcome.session_id).bytes_in_use

    gc.collect()
    eventually(lambda: used() == 0)
    dropped, deleted = jax.device_put([np.zeros(1000, "f4"), np.zeros(24, "i1")])
    eventually(lambda: used() == 4024)
    del dropped
    eventually(lambda: used() == 24)
    deleted.delete()
    eventually(lambda: used() == 0)
