import pytest

from servers import LANES


@pytest.fixture(params=LANES)
def lane(request, monkeypatch):
    """Each lane in turn, forced on this process's sessions."""
    monkeypatch.setenv("OUTBOARD_TRANSPORT", request.param)
    return request.param
