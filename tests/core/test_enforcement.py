"""An edit reaches the scheduler, where its effect could only be seen by timing."""

import dataclasses
from unittest import mock

from outboard_server.access.rights import Token
from outboard_server.access.tokens import TokenBook
from outboard_server.activity import Activity, Meters
from outboard_server.enforcement import Enforcer
from outboard_server.session.graph import TaskGraph
from outboard_server.session.runtime import Runtime
from outboard_server.session.tasks import Caller


def test_a_running_session_gets_the_weight_that_another_server_wrote(tmp_path):
    book = TokenBook(tmp_path)
    entry, _ = book.create(Token("alice"))
    runtime = Runtime(mock.Mock(), [1000, 1000], [0], is_cpu=False)
    account = runtime.ledger.open("session 1", None, "alice", None)
    graph = TaskGraph(Caller("1", entry.token), account, runtime.admission, Activity(Meters()))
    session = mock.Mock(token=entry.token)
    session.runner.state.graph = graph
    enforcer = Enforcer(book, mock.Mock(sessions=lambda: [session]), runtime, mock.Mock())
    TokenBook(tmp_path).edit("alice", lambda token: dataclasses.replace(token, weight=3))
    enforcer.catch_up()
    assert graph.resident.flow.weight == graph.caller.token.weight == 3
