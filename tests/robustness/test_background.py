"""A session's background threads, without a server."""

import threading

import pytest

from outboard_proto.errors import ResourceExhausted
from outboard_server import background


@pytest.fixture
def blocked(monkeypatch):
    """All its threads for tasks without a lane are taken, until the event is set."""
    monkeypatch.setattr(background, "MAX_THREADS", 2)
    monkeypatch.setattr(background, "MAX_TASKS", 10)
    tasks, go = background.Background(lambda: None, lambda: None, pytest.fail), threading.Event()
    for _ in range(3):
        tasks.submit(go.wait)
    yield tasks, go
    go.set()
    tasks.close()


def test_a_burst_of_compiles_holds_up_no_lane(blocked):
    tasks, go = blocked
    tasks.submit(go.set, "lane")
    assert go.wait(30)


def test_waiting_tasks_are_bounded(blocked):
    (tasks, go), done = blocked, threading.Event()
    for task in [go.wait] * 10 + [done.set]:
        tasks.submit(task, "lane")
    with pytest.raises(ResourceExhausted, match="limit of 10 fetches"):
        tasks.check_room()
    go.set()
    assert done.wait(30)
    tasks.check_room()
