"""Having the server record, and reading its times on this process's clock."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any, NamedTuple

from outboard.wire.receivers import Answer
from outboard_proto.v1.outboard_pb2 import Command, Reply
from outboard_proto.v1.recordings_pb2 import Recording, RecordingCommand, StopRecording

if TYPE_CHECKING:
    from outboard.wire.stream import CommandStream

_READINGS = 3  # the first may queue behind the program's commands


class Reading(NamedTuple):
    """The server read its clock as `theirs` at some moment between `asked` and `answered`."""

    asked: float
    theirs: float
    answered: float

    @property
    def doubt(self) -> float:
        return self.answered - self.asked

    @property
    def lead(self) -> float:
        return self.theirs - (self.asked + self.answered) / 2


class Clock(NamedTuple):
    """The server's, from readings at both ends of a recording, since clocks drift apart."""

    first: Reading
    last: Reading

    def ours(self, theirs: float) -> float:
        first, last = self
        if all(each.asked <= each.theirs <= each.answered for each in self):
            return theirs  # as on one machine, where a guess would only add an error
        share = (theirs - first.theirs) / (last.theirs - first.theirs)
        return theirs - first.lead - share * (last.lead - first.lead)


class ServerRecording:
    """It begins when it is made."""

    def __init__(self, stream: CommandStream, subject: RecordingCommand.Subject) -> None:
        self._stream = stream
        self._id = stream.new_ids()
        try:
            self._ask(self._id, None, start=subject)
            self._first = self._read_clock(None)
        except BaseException:
            self.discard()
            raise

    def stop(self, grace: float, timeout: float | None = None) -> tuple[Recording, Clock]:
        """The server gives running work `grace` to end. `timeout` is for each of its answers."""
        try:
            last = self._read_clock(timeout)
            stop = StopRecording(recording=self._id, patience_seconds=grace)
            _, data = self._ask(self._stream.new_ids(), timeout, stop=stop)
        finally:
            self.discard()
        return Recording.FromString(bytes(data)), Clock(self._first, last)

    def discard(self) -> None:
        self._stream.release(self._id)

    def _read_clock(self, timeout: float | None) -> Reading:
        readings = []
        for _ in range(_READINGS):
            asked = time.perf_counter()
            reply, _data = self._ask(self._stream.new_ids(), timeout, read_clock=True)
            readings.append(Reading(asked, reply.clock, time.perf_counter()))
        return min(readings, key=lambda reading: reading.doubt)

    def _ask(self, id: int, timeout: float | None, **request: Any) -> tuple[Reply, memoryview]:
        answer = Answer()
        command = Command(id=id, recording=RecordingCommand(**request))
        self._stream.send(command, receiver=answer, wait=False)
        return answer.wait_unobserved(timeout), answer.data
