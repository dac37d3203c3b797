import pytest

from servers import Server


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """A server whose tokens the tests may change, each under names of its own."""
    with Server(tmp_path_factory.mktemp("tokens")) as server:
        yield server
        assert "Traceback" not in server.log.read_text()
