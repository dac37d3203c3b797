"""The bound on run-ahead and the queue behind it, without threads."""

from outboard.wire.outbox import PythonOutbox
from outboard.wire.window import COMMAND_BYTES, WINDOW_BYTES, Window


def test_commands_and_bytes_both_fill_it():
    for commands, size in ((WINDOW_BYTES // COMMAND_BYTES, 0), (1, WINDOW_BYTES)):
        window = Window()
        window.sent(10, window.ticket(commands, size))
        window.acknowledge(9)
        assert window.is_full()
        window.acknowledge(10)
        assert not window.is_full()


def test_a_ticket_that_was_never_sent_is_not_lost():
    window = Window()
    window.ticket(1, WINDOW_BYTES - 2 * COMMAND_BYTES)
    window.sent(1, window.ticket(1))
    assert window.is_full()
    window.acknowledge(1)
    assert not window.is_full()


def test_a_held_command_keeps_later_ones_counted():
    window = Window()
    window.hold(1, id=5)
    window.sent(2, window.ticket(1, WINDOW_BYTES))
    window.acknowledge(2)
    assert window.is_full()
    window.let_go(5)
    window.acknowledge(2)
    assert not window.is_full()


def test_a_closed_outbox_never_waits():
    outbox = PythonOutbox()
    outbox.close(None)
    assert [outbox.take(None) for _ in range(3)] == [[], [], []]
