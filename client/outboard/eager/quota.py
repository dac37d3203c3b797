"""Checks a session's quota at each call, where the server's operator has set one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from outboard.wire.lease import MemoryLease, PythonBalance
from outboard.wire.receivers import Answer
from outboard_proto.errors import Error, ResourceExhausted
from outboard_proto.v1.outboard_pb2 import Command

if TYPE_CHECKING:
    from outboard.wire.stream import CommandStream

_MAX_COSTS = 1 << 14


class Quota:
    """Only the server knows what an operation takes, so the first of each kind waits to hear."""

    def __init__(self, stream: CommandStream) -> None:
        self._stream = stream
        self._lease = MemoryLease(stream, PythonBalance())
        self._memories = {each.id: at for at, each in enumerate(stream.welcome.platform.devices)}
        self._costs: dict[Hashable, tuple[int, int]] = {}

    def spend(self, device: int, added: int, scratch: int = 0) -> None:
        self._lease.spend(added, added + scratch, memory=self._memories[device])

    def spend_on_array(self, device: int, nbytes: int) -> None:
        self._lease.spend_on_array(nbytes, self._memories[device])

    def send_run(
        self,
        command: Command,
        key: Hashable,
        device: int,
        may_wait: bool,
        ask_about_results: Callable[[], Sequence[Answer]],
    ) -> None:
        """A wait also learns what the results are, or the op that takes them would seem new too."""
        if (cost := self._costs.get(key)) is not None:
            self.spend(device, *cost)
        if cost is not None or not may_wait:
            self._stream.send(command)
            return
        command.op.run.report, answer = True, Answer()
        self._stream.send(command, receiver=answer)
        descriptions = ask_about_results()
        try:
            report = answer.wait().op
        except ResourceExhausted:
            raise
        except Error:  # it is for those who read the outputs
            return
        if len(self._costs) >= _MAX_COSTS:
            self._costs.clear()
        self._costs[key] = report.bytes_added, report.bytes_at_peak - report.bytes_added
        self._lease.deduct(report.bytes_added)
        with contextlib.suppress(Error):
            for description in descriptions:
                description.wait()
