"""Ordinary JAX programs give the same results through a server as locally."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from remote_jax import assert_same_as_local
from servers import PLATFORM

pytestmark = pytest.mark.usefixtures("remote")

MATRIX = np.random.default_rng(0).normal(size=(6, 6)).astype(np.float32)
POSITIVE = MATRIX @ MATRIX.T + np.eye(6, dtype=np.float32)


def loss(x):
    return jnp.sum(jnp.tanh(x @ x) ** 2)


def rebuild_svd(x):
    u, s, vt = jnp.linalg.svd(x)
    return s, (u * s) @ vt


PROGRAMS = {
    "eager": lambda x: (jnp.asarray(x) * 2 + 1)[::2, 1].sum(),
    "jit": jax.jit(lambda x: {"a": x @ x, "b": (x.T, x.sum())}),
    "identity": jax.jit(lambda x: (x + 0, x * 1)),
    "no inputs": lambda x: jax.jit(lambda: jnp.arange(5) ** 2)(),
    "unused input": lambda x: jax.jit(lambda a, b: a + 1, keep_unused=True)(x, x),
    "grad": jax.grad(loss),
    "hessian": lambda x: jax.jit(jax.hessian(loss))(x[:2, :2]),
    "vmap": jax.vmap(lambda row: jnp.outer(row, row)),
    "cond": lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
    "switch": lambda x: lax.switch(2, [jnp.sin, jnp.cos, jnp.exp], x),
    "while": lambda x: lax.while_loop(lambda a: a.sum() < 1e3, lambda a: abs(a) * 2, x),
    "scan": lambda x: lax.scan(lambda total, row: (total + row, total), x[0], x),
    "remat": jax.grad(jax.checkpoint(loss)),
    "random": lambda x: jax.random.normal(jax.random.split(jax.random.key(3))[1], (4, 3)),
    "permutation": lambda x: jax.random.permutation(jax.random.key(0), 10),
    "sort": lambda x: (jnp.sort(x), jnp.argsort(x), lax.top_k(x, 2)),
    "scatter": lambda x: jnp.asarray(x).at[np.array([0, 2])].add(1),
    "fft": jnp.fft.fft2,
    "svd": rebuild_svd,
    "eigh": lambda x: jnp.linalg.eigvalsh(POSITIVE),
    "qr": lambda x: jnp.matmul(*jnp.linalg.qr(x)),
    "solve": lambda x: jnp.linalg.solve(POSITIVE, x),
    "cholesky": lambda x: jnp.linalg.cholesky(POSITIVE),
    "convolution": lambda x: lax.conv(x[None, None], x[None, None, :3, :3], (1, 1), "SAME"),
    "large constant": lambda x: jax.jit(lambda a: a[0, 0] + np.arange(400_000.0, dtype="f4"))(x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    assert_same_as_local(PROGRAMS[name], MATRIX)


def test_the_device_looks_like_the_servers_own():
    device = jax.devices()[0]
    assert device.platform == jax.default_backend() == PLATFORM
    assert "outboard" in device.client.platform_version
    assert "outboard" not in jax.devices("client")[0].client.platform_version


def test_64_bit_values_are_not_narrowed():
    with jax.enable_x64(True):
        assert int(jnp.asarray(2**60) + 1) == 2**60 + 1
        assert float(jnp.asarray(1.0) + 1e-12) == 1.0 + 1e-12


def test_a_program_with_no_outputs_runs():
    assert jax.jit(lambda x: None, keep_unused=True)(MATRIX) is None
    assert float(jnp.ones(3).sum()) == 3


def test_donation_consumes_its_input():
    step = jax.jit(lambda x, y: x + y, donate_argnums=0)
    x, y = jnp.zeros(1000), jnp.ones(1000)
    result = step(x, y)
    assert x.is_deleted()
    assert not y.is_deleted()
    for _ in range(99):
        result = step(result, y)
    np.testing.assert_array_equal(result, np.full(1000, 100))
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        step(x, y)


def test_a_download_under_way_survives_donation():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = jnp.zeros(4 << 20)
    alias = x.addressable_data(0)
    alias.copy_to_host_async()
    for _ in range(5):
        x = step(x)
    assert float(x[-1]) == 5


def test_donating_an_array_that_is_also_read_is_refused_and_loses_nothing():
    x = jnp.arange(4.0)
    with pytest.raises((RuntimeError, ValueError), match="donate"):
        jax.jit(lambda a, b: a + b, donate_argnums=0)(x, x)
    np.testing.assert_array_equal(x, [0, 1, 2, 3])


def test_a_compile_error_has_xlas_message_and_the_session_goes_on():
    call = jax.ffi.ffi_call("no_such_target", jax.ShapeDtypeStruct((2,), jnp.float32))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)no_such_target.*serve --ffi"):
        call(jnp.ones(2)).block_until_ready()
    assert float(jnp.ones(2).sum()) == 2


def test_an_execution_error_reaches_only_its_dependants():
    healthy = jnp.ones(3)
    failed = jax.jit(lambda x: jax.pure_callback(lambda _: 1 / 0, x, x))(healthy)
    dependant = jax.jit(lambda x: x[:2])(failed)
    for array in (failed, dependant):
        with pytest.raises(jax.errors.JaxRuntimeError, match="division by zero"):
            array.block_until_ready()
    assert float(healthy.sum()) == 3


def test_a_result_that_no_device_could_hold_is_refused_at_the_call():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*needs 256.0 TiB"):
        jax.jit(lambda x: jnp.broadcast_to(x[0], (2**46,)))(jnp.ones(3))


def test_a_compile_option_that_names_a_file_is_refused(tmp_path):
    lowered = jax.jit(lambda x: x + 1).lower(MATRIX)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"PERMISSION_DENIED.*xla_dump_to"):
        lowered.compile({"xla_dump_to": str(tmp_path)})
    assert not list(tmp_path.iterdir())
