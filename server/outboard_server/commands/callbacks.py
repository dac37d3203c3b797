"""Host callbacks: a running program calls back into the client that launched it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from outboard_proto import dtypes, errors, framing
from outboard_proto.errors import Cancelled, Error, InvalidArgument
from outboard_proto.framing import Array
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.outboard_pb2 import Command, Reply
from outboard_proto.v1.programs_pb2 import Callback
from outboard_server.xla.executables import Executable, HostCallback
from outboard_server.xla.programs import CallbackSite

if TYPE_CHECKING:
    from outboard_server.session import Session

_TOKEN = np.empty((), dtypes.TOKEN)
_RAISED = "the client's callback raised: "


class HostCallbacks:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._ids = itertools.count(framing.FIRST_SERVER_ID)
        self._waiting: dict[int, tuple[Sequence[TensorSpec], SimpleQueue[list[Array] | Error]]] = {}

    def stubs(self, executable_id: int, executable: Executable) -> list[HostCallback]:
        return [
            functools.partial(self._call, executable_id, index, site or CallbackSite())
            for index, site in enumerate(executable.callbacks)
        ]

    def _call(
        self, executable_id: int, index: int, site: CallbackSite, *arguments: Any
    ) -> tuple[Array, ...]:
        """XLA calls this, on any of its threads. It passes None for a token."""
        id, answers = next(self._ids), SimpleQueue[list[Array] | Error]()
        arrays = [_TOKEN if argument is None else argument for argument in arguments]
        callback = Callback(
            executable=executable_id,
            index=index,
            arguments=[TensorSpec(array.shape, array.dtype).to_wire() for array in arrays],
            results=[spec.to_wire() for spec in site.results],
            send_channels=site.send_channels,
            recv_channels=site.recv_channels,
        )
        self._waiting[id] = site.results, answers
        try:
            if self._session.closed:
                raise Cancelled("the client has gone")
            self._session.replies.post(Reply(id=id, callback=callback), arrays)
            self._session.replies.flush()
            answer = answers.get()
        finally:
            del self._waiting[id]
        if isinstance(answer, Error):
            raise RuntimeError(f"{_RAISED}{answer}")
        return tuple(answer)

    def take_result(self, command: Command, data: memoryview) -> None:
        if (waiting := self._waiting.get(command.id)) is None:
            raise InvalidArgument(f"no callback with id {command.id} is waiting for a result")
        specs, answers = waiting
        try:
            if command.callback_result.HasField("failure"):
                raise errors.from_wire(command.callback_result.failure)
            all_bytes = TensorSpec([sum(spec.nbytes for spec in specs)], np.uint8)
            self._session.uploads.receive(
                command, data, all_bytes, lambda raw: answers.put(framing.unpack(specs, raw.data))
            )
        except Error as error:
            answers.put(error)

    def close(self) -> None:
        for _, answers in self._waiting.copy().values():
            answers.put(Cancelled("the client has gone"))


def without_server_frames(error: Error) -> Error:
    """XLA quotes the stub's traceback. Keep its own words, and the client's traceback."""
    before, raised, after = str(error).partition(_RAISED)
    if not raised:
        return error
    return type(error)(before.partition("Traceback")[0].removesuffix("RuntimeError: ") + after)
