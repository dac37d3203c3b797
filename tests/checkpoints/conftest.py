import shutil

import pytest

from checkpoints.samples import BUNDLES


@pytest.fixture
def data(tmp_path):
    """A data folder with a copy of the bundles, free to damage."""
    return shutil.copytree(BUNDLES, tmp_path / "data")
