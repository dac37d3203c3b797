"""Pointing this process's JAX at a server, and comparing with the local CPU."""

import contextlib
import sys

import jax
import numpy as np

import outboard
from outboard.plugin import backend
from servers import SERVER_PYTHON

# A program that shows whether JAX falls back to its own devices after a failure.
TWICE = """
import jax
for attempt in range(2):
    try:
        print(jax.devices())
    except RuntimeError as error:
        print(error)
"""


@contextlib.contextmanager
def using(server):
    """Takes a server or an address, and yields the plugin's stream. Then JAX is local again."""
    outboard.use(getattr(server, "address", server))
    stream = backend.server.client.stream
    try:
        yield stream
    finally:
        backend.use(None)
        stream.close()


def is_remote(array):
    return all("outboard" in device.client.platform_version for device in array.devices())


def assert_same_as_local(function, *arguments, tolerance=1e-4):
    """Exact against a CPU server with this jaxlib; within `tolerance` against any other."""
    with jax.default_matmul_precision("highest"):
        remote = function(*arguments)
        with jax.default_device(jax.devices("client")[0]):
            local = function(*arguments)
    assert jax.tree.structure(remote) == jax.tree.structure(local)
    for actual, expected in zip(jax.tree.leaves(remote), jax.tree.leaves(local), strict=True):
        assert is_remote(actual)
        assert not is_remote(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if jax.default_backend() == "cpu" and sys.executable == SERVER_PYTHON:
            assert np.asarray(actual).tobytes() == np.asarray(expected).tobytes()
        else:
            np.testing.assert_allclose(
                np.asarray(actual).astype(complex),
                np.asarray(expected).astype(complex),
                rtol=tolerance,
                atol=tolerance,
            )
