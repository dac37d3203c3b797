"""What can happen to a session.

Besides these, an event may be a `Command`, an `Action` that has been performed, or admission's
`Decision` or `Tick`.
"""

from __future__ import annotations

from typing import NamedTuple

from outboard_proto.errors import Error
from outboard_proto.framing import Array
from outboard_proto.v1.outboard_pb2 import Command
from outboard_server.session.tasks import Task


class Payload(NamedTuple):
    """A command with data, which stays valid until the actions that it causes are performed."""

    command: Command
    data: memoryview


class Arrived(NamedTuple):
    """The last chunk of a transfer is in its array, or there was no memory for that."""

    id: int
    array: Array | Error


class Asked(NamedTuple):
    """A running or compiling program has sent its client a question, and waits for the answer."""

    id: int
    task: Task
    most_bytes: int


class CaughtUp:
    """There are no more commands for now."""


class Stalled:
    """The thread that takes commands is held up in an action, and another will take the next."""


class Recall:
    """The client should give back its lease."""


class Goodbye:
    """The client has left. The updates that it has sent still take effect."""


class Close:
    """End at once. Only what is already running goes on."""
