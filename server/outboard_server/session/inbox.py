"""The data that is arriving in chunks, for tasks that cannot start until it is whole."""

from __future__ import annotations

from collections.abc import Iterable

from outboard_proto.errors import Cancelled, Error, InvalidArgument, ResourceExhausted
from outboard_proto.framing import Array, Data
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.outboard_pb2 import Command
from outboard_server.session.actions import Receive, Tell
from outboard_server.session.events import Arrived
from outboard_server.session.graph import TaskGraph
from outboard_server.session.tasks import Task

MAX_OPEN_TRANSFERS = 1024
SMALL_DATA_BYTES = 16 << 10  # copying so little twice costs less than an action


class Receiving(Task):
    data: Array | Data = b""


class Inbox:
    def __init__(self, graph: TaskGraph) -> None:
        self.open: dict[int, Receiving] = {}
        self._graph = graph

    def receive(
        self, task: Receiving, command: Command, data: memoryview, spec: TensorSpec | None = None
    ) -> None:
        """Submit a task that takes a command's data. Nothing is allocated past a quota."""
        graph, id, size = self._graph, command.id, command.data_size + command.more_size
        graph.submit(task)
        try:
            if spec is not None and size != spec.nbytes:
                raise InvalidArgument(f"{spec} takes {spec.nbytes} bytes, but {size} were sent")
            if command.more_size and len(self.open) >= MAX_OPEN_TRANSFERS:
                raise ResourceExhausted(
                    f"this session has reached its limit of {MAX_OPEN_TRANSFERS} unfinished uploads"
                )
            graph.pay(task)
        except Error as error:
            task.error = task.error or error
        if task.error is None and not command.more_size and size <= SMALL_DATA_BYTES:
            task.data = bytes(data)
        elif task.error is None:
            self.cancel([id])
            self.open[id] = task
            task.missing += 1
            graph.actions.append(Receive(id, spec or TensorSpec([size], "uint8"), data))

    def chunk(self, command: Command, data: memoryview) -> None:
        """Those of a transfer that was refused or dropped are ignored."""
        if (task := self.open.get(command.id)) is not None and task.has_ended:
            self.cancel([command.id])
        elif task is not None:
            self._graph.actions.append(Tell("gather", (command.id, data)))

    def arrived(self, event: Arrived) -> None:
        if (task := self.open.pop(event.id, None)) is not None:
            if isinstance(event.array, Error):
                task.error = event.array
            else:
                task.data = event.array
                task.missing -= 1
            self._graph.ready.append(task)

    def cancel(self, ids: Iterable[int], reason: Error | None = None) -> None:
        for id in ids:
            if (task := self.open.pop(id, None)) is not None:
                task.error = reason or Cancelled("it was released before all of its data came")
                self._graph.ready.append(task)
                self._graph.actions.append(Tell("expect", (id, None)))
