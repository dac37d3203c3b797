import pytest

from proxy import Proxy


@pytest.fixture
def proxy(server):
    with Proxy(server.address) as proxy:
        yield proxy
