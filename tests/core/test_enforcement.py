"""An edit reaches the scheduler, where its effect could only be seen by timing."""

import dataclasses
import threading
from unittest import mock

from outboard_server.access.enforcement import Enforcer
from outboard_server.scheduling.dispatcher import Dispatcher

from outboard_server.access.rights import Token
from outboard_server.access.tokens import TokenBook


def test_a_running_session_gets_the_weight_that_another_server_wrote(tmp_path):
    book = TokenBook(tmp_path)
    entry, _ = book.create(Token("alice"))
    party = Dispatcher([0], runs_in_order=True).join("alice", 1)
    session = mock.Mock(token=entry.token, closed=False, launcher=mock.Mock(party=party))
    host = mock.MagicMock(tokens=book, pools=mock.MagicMock(lock=threading.Lock()))
    host.registry.sessions.return_value = [session]
    enforcer = Enforcer(host)
    TokenBook(tmp_path).edit("alice", lambda token: dataclasses.replace(token, weight=3))
    enforcer.catch_up()
    assert party.weight == session.token.weight == 3
