import pytest

from checkpoints.samples import BUNDLES
from robustness.visiting import assert_empty, delete_publications
from servers import Server


@pytest.fixture(scope="session")
def _cramped(tmp_path_factory):
    arguments = ("--cpu-devices", 2, "--device-memory", "4MiB", "--swap-memory", "1MiB")
    folder = tmp_path_factory.mktemp("cramped")
    with Server(folder, *arguments, "--data-dir", BUNDLES, platform="cpu") as server:
        yield server


@pytest.fixture
def cramped(_cramped):
    """A server whose device is always full, and on which a test must leave nothing."""
    yield _cramped
    delete_publications(_cramped)
    assert_empty(_cramped)
