"""Other libraries read an array through the buffer protocol, DLPack or its address."""

import ctypes
import gc
import hashlib
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import _jax

from outboard.plugin import backend, capsules
from remote_jax import is_remote
from servers import eventually

pytestmark = pytest.mark.usefixtures("four_remote")

MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)


class Producer:
    """Another library's tensor."""

    def __init__(self, array):
        self.__dlpack__ = lambda **options: array.__dlpack__(**options)
        self.__dlpack_device__ = lambda: array.__dlpack_device__()


def sharded():
    return jax.device_put(np.arange(4.0), NamedSharding(jax.make_mesh((4,), ("a",)), P("a")))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "int64", "uint64", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4)])
def test_readers_get_the_values(dtype, shape, tmp_path):
    host = np.resize(MATRIX + 1, shape).astype(dtype)
    with jax.enable_x64(True):
        x = jax.device_put(host)
    view = memoryview(x)
    assert (view.readonly, view.shape, view.tobytes()) == (True, shape, host.tobytes())
    assert hashlib.sha256(x).digest() == hashlib.sha256(host).digest()
    with (tmp_path / "array").open("wb") as file:
        file.write(x)
    assert (tmp_path / "array").read_bytes() == host.tobytes()
    np.testing.assert_array_equal(np.frombuffer(x, dtype), host.ravel())
    for read in (np.asarray, np.from_dlpack):
        np.testing.assert_array_equal(read(x), host, strict=True)
    assert not shape or bytes(x) == host.tobytes()


def test_views_share_one_host_copy_and_hold_no_device_memory(four_remote, four_device_server):
    gc.collect()
    x = jax.device_put(MATRIX)
    view, array = memoryview(x), np.asarray(x)
    assert np.shares_memory(array, np.asarray(view))
    assert np.shares_memory(array, jax.device_get(x))
    del x
    eventually(lambda: not four_device_server.session(four_remote.welcome.session_id).bytes_in_use)
    assert view.tolist() == array.tolist() == MATRIX.tolist()


def test_what_has_no_buffer_locally_has_none_here():
    deleted, donated = jnp.ones(2), jnp.ones(2)
    view = memoryview(donated)
    deleted.delete()
    jax.jit(lambda x: x + 1, donate_argnums=0)(donated)
    assert view.tolist() == [1, 1]
    failed = jax.jit(lambda x: jax.pure_callback(lambda _: 1 / 0, x, x))(jnp.ones(2))
    causes = ["BF16", "single shard", "deleted", "deleted", "division by zero"]
    arrays = [jnp.ones(2, jnp.bfloat16), sharded(), deleted, donated, failed]
    for array, cause in zip(arrays, causes, strict=True):
        with pytest.raises(BufferError, match=cause):
            memoryview(array)
    with pytest.raises(TypeError, match="not writable"):
        ctypes.c_char.from_buffer(jnp.ones(2))
    with pytest.raises(BufferError, match="only supported for unsharded"):
        sharded().__dlpack_device__()
    with pytest.raises(BufferError, match="singular device"):
        np.from_dlpack(sharded())
    with pytest.raises(BufferError, match="no DLPack equivalent"):
        np.from_dlpack(jnp.ones(2, jnp.int4))
    for array in (deleted, donated):
        with pytest.raises(RuntimeError, match="deleted"):
            np.from_dlpack(array)
    assert memoryview(sharded().addressable_data(3)).tolist() == [3]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bool_, jnp.bfloat16, jnp.float8_e4m3fn])
@pytest.mark.parametrize("copy", [None, True, False])
def test_dlpack_round_trips(dtype, copy):
    host = MATRIX.astype(dtype)
    x = jax.device_put(host)
    for source in (x, Producer(x)):
        y = jax.dlpack.from_dlpack(source, copy=copy)
        assert (y.device, y.committed) == (jax.devices("cpu")[0], True)
        np.testing.assert_array_equal(y, host, strict=True)
        y.delete()
    assert not x.is_deleted()


def test_jaxlib_reads_our_capsules():
    local = _jax.get_tfrt_cpu_client(asynchronous=False).devices()[0]
    for name in capsules._CODES:
        host = np.array([0.5, 2], name)
        read = _jax.dlpack_managed_tensor_to_buffer(jax.device_put(host).__dlpack__(), local, None)
        np.testing.assert_array_equal(read, host, strict=True)


def test_a_host_array_is_imported_with_its_strides():
    imported = jnp.from_dlpack(MATRIX.T, device=jax.devices()[1])
    assert is_remote(imported)
    np.testing.assert_array_equal(imported, MATRIX.T)


def test_writing_to_an_export_leaves_the_array_alone():
    x = jax.device_put(MATRIX)
    exported = np.from_dlpack(x)
    assert exported.ctypes.data % 64 == 0
    ctypes.memset(exported.ctypes.data, 0, exported.nbytes)
    np.testing.assert_array_equal(x, MATRIX)


def test_an_address_is_that_of_a_copy_which_lasts_as_long_as_the_buffer():
    x = jax.device_put(MATRIX, jax.devices()[0])
    by_columns = jax.device_put(x, Format(Layout((1, 0)), x.sharding))
    address = x.unsafe_buffer_pointer()
    assert address % 64 == 0
    assert address == x.addressable_data(0).unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
    assert address != jnp.copy(x).unsafe_buffer_pointer()
    assert ctypes.string_at(address, x.nbytes) == MATRIX.tobytes()
    assert ctypes.string_at(by_columns.unsafe_buffer_pointer(), x.nbytes) == MATRIX.T.tobytes()
    copies = list(map(weakref.ref, backend.server.client.outbox.host_copies.values()))
    x.delete()
    jax.jit(lambda x: x + 1, donate_argnums=0)(by_columns)
    del by_columns
    gc.collect()
    assert [copy() for copy in copies] == [None, None]


ON_A_GPU = """
import jax, jax.numpy as jnp, numpy as np, pytest
from jax.dlpack import from_dlpack
from outboard.plugin import client, devices

class Renamed(devices.Devices):
    def __init__(self, outbox, welcome, *others):
        welcome.platform.name = welcome.platform.version = "cuda"
        super().__init__(outbox, welcome, *others)

client.Devices = Renamed
x = jax.device_put(np.arange(3, dtype="f4"), jax.devices()[1])
assert x.device.platform == "gpu"
assert x.__dlpack_device__() == (1, 0)
assert np.from_dlpack(x).tolist() == memoryview(x).tolist() == [0, 1, 2]
assert not hasattr(x, "__cuda_array_interface__")
with pytest.raises(BufferError, match="only to host memory"):
    x.__dlpack__(dl_device=(2, 1))
with pytest.raises(jax.errors.JaxRuntimeError, match="np.asarray"):
    x.unsafe_buffer_pointer()
y = from_dlpack(x)
assert (y.device, y.tolist()) == (x.device, [0, 1, 2])
"""


def test_a_host_copy_is_never_passed_off_as_a_gpus_memory(four_device_server):
    four_device_server.run(ON_A_GPU)
