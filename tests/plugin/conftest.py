import pytest

from remote_jax import using


@pytest.fixture(scope="module")
def remote(server):
    """JAX's default backend is the shared server, for one module."""
    with using(server) as stream:
        yield stream


@pytest.fixture(scope="module")
def four_remote(four_device_server):
    with using(four_device_server) as stream:
        yield stream
