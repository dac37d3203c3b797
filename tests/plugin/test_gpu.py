"""GPU features from a client that has no CUDA packages. Needs OUTBOARD_TEST_PLATFORM=gpu."""

import textwrap

import jax
import pytest

from servers import PLATFORM

pytestmark = pytest.mark.skipif(PLATFORM != "gpu", reason="needs a GPU server")

WITHOUT_CUDA = """
import importlib.abc, sys
class NoCuda(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name.startswith(("jax_cuda", "jax_plugins.xla_cuda", "nvidia", "triton")):
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, NoCuda())
import jax, jax.numpy as jnp, numpy as np
from jax.experimental import pallas as pl
assert jax._src.lib.cuda_versions is None
random = np.random.default_rng(0)
"""

PROGRAMS = {
    "cuSOLVER": """
        jax.config.update("jax_default_matmul_precision", "highest")
        a = random.normal(size=(3, 40, 40)).astype("f4")
        s = a @ a.mT + np.eye(40, dtype="f4")
        for name, argument in [("svdvals", a), ("eigvalsh", s), ("inv", s), ("cholesky", s)]:
            expected = getattr(np.linalg, name)(argument)
            np.testing.assert_allclose(getattr(jnp.linalg, name)(argument), expected, atol=2e-3)
        np.testing.assert_allclose(jnp.matmul(*jnp.linalg.qr(a)), a, atol=1e-4)
        assert "cusolver" in jax.jit(jnp.linalg.qr).lower(a).as_text()
    """,
    "hybrid kernels": """
        a = random.normal(size=(30, 30)).astype("f4")
        q, r, order = map(np.asarray, jax.lax.linalg.qr(a, pivoting=True))
        np.testing.assert_allclose(q @ r, a[:, order], atol=1e-4)
        w, left, _ = map(np.asarray, jax.lax.linalg.eig(a))
        np.testing.assert_allclose(left.conj().T @ a, w[:, None] * left.conj().T, atol=1e-3)
    """,
    "large arrays after small ones": """
        limit = jax.devices()[0].memory_stats()["bytes_limit"]
        small = [jnp.full(limit // 256, 1, "u1").block_until_ready() for _ in range(200)]
        del small
        assert jnp.full(limit * 3 // 4 // 4, 1, "f4")[-1] == 1
    """,
    "a compile beside a slow callback": """
        import threading
        from jax.experimental import io_callback
        called, answered = threading.Event(), threading.Event()
        def slow():
            called.set()
            assert answered.wait(100)
        waiting = threading.Thread(target=jax.jit(lambda: io_callback(slow, None)))
        waiting.start()
        called.wait()
        x = jax.ShapeDtypeStruct((1031, 1031), "bfloat16")
        jax.jit(lambda x: x @ x).lower(x).compile()
        answered.set()
        waiting.join()
        jax.effects_barrier()
    """,
    "cuDNN attention": """
        q, k, v = jnp.asarray(random.normal(size=(3, 2, 128, 4, 64)), jnp.bfloat16)
        def attend(how):
            f = lambda q: jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=how)
            return jax.jit(lambda q: (f(q), jax.grad(lambda q: f(q).sum())(q)))
        assert "cudnn" in attend("cudnn").lower(q).as_text()
        for actual, expected in zip(attend("cudnn")(q), attend("xla")(q)):
            np.testing.assert_allclose(np.float32(actual), np.float32(expected), atol=0.2)
    """,
    "Pallas on Triton": """
        from jax.experimental.pallas import triton
        def kernel(x, y, out):
            out[...] = x[...] * 2 + y[...]
        x = jnp.arange(1024.0)
        call = pl.pallas_call(kernel, jax.typeof(x), compiler_params=triton.CompilerParams())
        np.testing.assert_array_equal(call(x, x), np.arange(1024) * 3)
    """,
    "Pallas on Mosaic GPU": """
        from jax.experimental.pallas import mosaic_gpu
        def kernel(x, y, out):
            out[...] = x[...] * 2 + y[...]
        x = jnp.arange(1024.0)
        call = mosaic_gpu.kernel(kernel, out_type=jax.ShapeDtypeStruct(x.shape, x.dtype))
        np.testing.assert_array_equal(call(x, x), np.arange(1024) * 3)
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(server, name):
    if "Triton" in name and jax.__version_info__ >= (0, 12):
        pytest.skip("this JAX has no Pallas on Triton")
    code = WITHOUT_CUDA + textwrap.dedent(PROGRAMS[name]) + "print(jax.default_backend())"
    assert server.run(code, CUDA_VISIBLE_DEVICES="") == "gpu\n"


UNWRITTEN = {
    "empty": "jax.jit(lambda: jax.lax.empty((1 << 20,), 'f4'))()",
    "ragged dot": """jax.lax.ragged_dot(
        jnp.ones((512, 128), "bfloat16"), jnp.ones((2, 128, 128), "bfloat16"),
        np.int32([8, 8]))[16:]""",
    "padded attention": """jax.nn.dot_product_attention(
        *jnp.ones((3, 1, 512, 4, 64), "bfloat16"), implementation="cudnn",
        query_seq_lengths=np.int32([8]), key_value_seq_lengths=np.int32([8]))[:, 8:]""",
}


@pytest.mark.parametrize("name", UNWRITTEN)
def test_a_guest_sees_nothing_that_the_owner_left(server, name):
    server.run("import jax.numpy as jnp; jnp.full(1 << 26, 7.0).block_until_ready()")
    code = f"{WITHOUT_CUDA}print(np.float32({UNWRITTEN[name]}).any())"
    assert server.run(code, OUTBOARD_ADDRESS=server.token(name)) == "False\n"
