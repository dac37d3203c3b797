"""Calls from a running or compiling program back into the client that asked for it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from outboard_proto import dtypes, errors, framing
from outboard_proto.errors import Cancelled, DeadlineExceeded, Error, InvalidArgument
from outboard_proto.framing import Array
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.outboard_pb2 import Command, Reply
from outboard_proto.v1.programs_pb2 import (
    Callback,
    CallbackResult,
    HostCall,
    Partitioned,
    Partitioning,
)
from outboard_server.xla.programs import MAX_PROGRAM_BYTES, CallbackSite

if TYPE_CHECKING:
    from outboard_server.session import Session

PATIENCE_SECONDS = 20

_TOKEN = np.empty((), dtypes.TOKEN)
_RAISED = "the client's callback raised: "


_Outcome = tuple[CallbackResult, Array] | Error


class Callbacks:
    """XLA calls these from any of its threads, and each blocks that thread for the answer."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._ids = itertools.count(framing.FIRST_SERVER_ID)
        self._waiting: dict[int, tuple[int, SimpleQueue[_Outcome]]] = {}

    def call_host(
        self,
        request: int,
        is_in_the_way: Callable[[], bool],
        index: int,
        site: CallbackSite,
        arguments: Sequence[Any],
    ) -> tuple[Array, ...]:
        arrays = [_TOKEN if argument is None else argument for argument in arguments]
        call = HostCall(
            index=index,
            arguments=[TensorSpec(array.shape, array.dtype).to_wire() for array in arrays],
            results=[spec.to_wire() for spec in site.results],
            send_channels=site.send_channels,
            recv_channels=site.recv_channels,
        )
        size = sum(spec.nbytes for spec in site.results)
        _, data = self._ask(Callback(request=request, host_call=call), arrays, size, is_in_the_way)
        if len(data) != size:
            raise RuntimeError(f"{_RAISED}it returned {len(data)} bytes instead of {size}")
        return tuple(framing.unpack(site.results, data.data))

    def ask_partitioner(self, request: int, question: Partitioning) -> tuple[Partitioned, bytes]:
        callback = Callback(request=request, partitioning=question)
        result, data = self._ask(callback, (), MAX_PROGRAM_BYTES)
        return result.partitioned, data.tobytes()

    def _ask(
        self,
        callback: Callback,
        arrays: Sequence[Array],
        most_bytes: int,
        is_in_the_way: Callable[[], bool] = lambda: False,
    ) -> tuple[CallbackResult, Array]:
        id, outcomes = next(self._ids), SimpleQueue[_Outcome]()
        self._waiting[id] = most_bytes, outcomes
        try:
            if self._session.closed:
                raise Cancelled("the client has gone")
            self._session.replies.stream(Reply(id=id, callback=callback), arrays)
            self._session.replies.flush()
            outcome = _wait(outcomes, is_in_the_way)
        finally:
            del self._waiting[id]
        if isinstance(outcome, Error):
            raise RuntimeError(f"{_RAISED}{outcome}")
        return outcome

    def take_result(self, command: Command, data: memoryview) -> None:
        if (waiting := self._waiting.get(command.id)) is None:
            return  # the server gave up on it
        most_bytes, outcomes = waiting
        result, size = command.callback_result, command.data_size + command.more_size
        try:
            if result.HasField("failure"):
                raise errors.from_wire(result.failure)
            if size > most_bytes:
                raise InvalidArgument(f"it returned {size} bytes, but may return {most_bytes}")
            self._session.uploads.stage(command, data, lambda raw: outcomes.put((result, raw)))
        except Error as error:
            outcomes.put(error)

    def close(self) -> None:
        for _, outcomes in self._waiting.copy().values():
            outcomes.put(Cancelled("the client has gone"))


def _wait(outcomes: SimpleQueue[_Outcome], is_in_the_way: Callable[[], bool]) -> _Outcome:
    while True:
        try:
            return outcomes.get(timeout=PATIENCE_SECONDS)
        except Empty:
            if is_in_the_way():
                return DeadlineExceeded(
                    f"the server gave up on it after {PATIENCE_SECONDS} seconds: XLA runs one "
                    "sharded program at a time, and another session's was waiting for this one"
                )


def without_server_frames(error: Error) -> Error:
    """XLA quotes the stub's traceback. Keep its own words, and the client's traceback."""
    before, raised, after = str(error).partition(_RAISED)
    if not raised:
        return error
    return type(error)(before.partition("Traceback")[0].removesuffix("RuntimeError: ") + after)
