"""GPU features from a client that has no CUDA packages. Needs OUTBOARD_TEST_PLATFORM=gpu."""

import textwrap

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
    code = WITHOUT_CUDA + textwrap.dedent(PROGRAMS[name]) + "print(jax.default_backend())"
    assert server.run(code, CUDA_VISIBLE_DEVICES="") == "gpu\n"
