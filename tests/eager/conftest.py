"""Sessions of the op API. Closing each raises any failure that its test did not see."""

import pytest

import outboard


@pytest.fixture
def s(server):
    with outboard.connect(server.address) as session:
        yield session


@pytest.fixture
def other(server):
    with outboard.connect(server.address) as session:
        yield session


@pytest.fixture
def four(four_device_server):
    with outboard.connect(four_device_server.address) as session:
        yield session


@pytest.fixture
def container(request, s):
    """A container of the test's own, which is emptied afterwards."""
    name = request.node.name
    yield name
    for info in s.variables(name):
        s.variable(info.name, container=name).delete()


@pytest.fixture
def traffic(s, monkeypatch):
    """The kinds of the requests that `s` has waited for, and of the commands that it has sent."""

    class Traffic:
        def __init__(self):
            self.waited, self.sent = [], []

    def spy(method, log):
        def call(command, *arguments, **keywords):
            kind = command.WhichOneof("kind")
            log.append(command.op.WhichOneof("kind") if kind == "op" else kind)
            return method(command, *arguments, **keywords)

        return call

    seen = Traffic()
    monkeypatch.setattr(s._stream, "request", spy(s._stream.request, seen.waited))
    monkeypatch.setattr(s._stream, "send", spy(s._stream.send, seen.sent))
    return seen
