"""Requests about the devices themselves."""

from __future__ import annotations

from typing import TYPE_CHECKING

from outboard_proto import properties
from outboard_proto.errors import Error
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.outboard_pb2 import Command, Reply
from outboard_server.tensors import check_extent

if TYPE_CHECKING:
    from outboard_server.session import Handler, Session


class DeviceCommands:
    def __init__(self, session: Session) -> None:
        self._backend = session.backend
        self._replies = session.replies
        self._space = session.space
        self.handlers: dict[str | None, Handler] = {
            "get_memory_stats": self._get_memory_stats,
            "get_default_layout": self._get_default_layout,
        }

    def _get_memory_stats(self, command: Command, _: memoryview) -> None:
        try:
            memory = self._backend.default_memory(command.get_memory_stats.device_id)
            stats = self._space.memory_stats(memory.pool)
        except Error as error:
            self._replies.post_outcome(command.id, error)
        else:
            self._replies.post(Reply(id=command.id, properties=properties.to_wire(stats)))

    def _get_default_layout(self, command: Command, _: memoryview) -> None:
        try:
            spec = TensorSpec.from_wire(command.get_default_layout.spec)
            check_extent(spec)
            layout = self._backend.default_layout(spec)
        except Error as error:
            self._replies.post_outcome(command.id, error)
        else:
            self._replies.post(Reply(id=command.id, layout=layout))
