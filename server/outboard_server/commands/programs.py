"""Commands that compile programs and run them."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

import numpy as np

from outboard_proto import properties
from outboard_proto.errors import Error, InvalidArgument, NotFound, ResourceExhausted
from outboard_proto.framing import Array
from outboard_proto.v1.outboard_pb2 import Command, Reply
from outboard_proto.v1.programs_pb2 import Compile, Execute
from outboard_server.commands.callbacks import Callbacks, without_server_frames
from outboard_server.commands.deferred import Deferred
from outboard_server.launcher import Cost
from outboard_server.monitoring.activity import COMPILE
from outboard_server.store import Job
from outboard_server.tensors import READY, Tensor
from outboard_server.xla.executables import Executable
from outboard_server.xla.options import read_options
from outboard_server.xla.programs import MAX_PROGRAM_BYTES

if TYPE_CHECKING:
    from outboard_server.session import Handler, Session

MAX_EXECUTABLES = 1 << 16
MAX_WAITING_COMPILES = 1024
_MOST_BYTES = (1 << 63) - 1  # a program's outputs can add up to more than a reply can say


class ProgramCommands:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._store = session.store
        self._replies = session.replies
        self._executables: dict[int, tuple[Executable, Cost] | None] = {}  # None while it compiles
        self._compiles = 0  # releasing its id does not stop one
        self._cancellations: dict[int, Future[None]] = {}
        self._launch = session.launcher.launch
        self.last_in_lane: dict[int | str, Job] = {}
        """Of the executions with host callbacks that have not ended."""
        self.left_behind: list[tuple[Tensor, int]] = []
        """Per execution, the largest and the size of the donated inputs that those still read."""
        self.callbacks = Callbacks(session)
        self.handlers: dict[str | None, Handler] = {
            "compile": self._compile,
            "execute": self._execute,
            "analyze_cost": self._analyze_cost,
            "callback_result": self.callbacks.take_result,
        }

    def release(self, ids: Sequence[int]) -> None:
        if not self._executables.keys().isdisjoint(ids):
            for id in ids:
                self._executables.pop(id, None)
                if cancelled := self._cancellations.pop(id, None):
                    cancelled.set_result(None)

    def clear(self) -> None:
        self.release(list(self._executables))
        self.last_in_lane.clear()

    def cost(self, id: int) -> Cost:
        return self._executable(id)[1]

    def beside_callbacks(self, step: Callable[[], None]) -> None:
        """Take a step that may wait for the device or for memory, under the session's lock.

        A running program may hold either until its callback returns, and the callback's result
        needs the stream's thread. So with callbacks outstanding, the step goes to the background.
        """
        if self.last_in_lane:
            self._session.later(step, "dispatch")
        else:
            step()

    def _executable(self, id: int) -> tuple[Executable, Cost]:
        if (loaded := self._executables.get(id)) is None:
            raise NotFound(f"no executable has id {id}; is it released, or still compiling?")
        return loaded

    def _compile(self, command: Command, data: memoryview) -> None:
        id, size = command.id, command.data_size + command.more_size
        if id in self._executables:
            raise InvalidArgument(f"id {id} is already in use")
        request = Compile(format=command.compile.format, options=command.compile.options)

        def start(code: Array) -> None:
            try:
                self._check_room()
            except Error as error:
                self._replies.post_outcome(id, error)
                return
            self._compiles += 1
            self._executables[id] = None
            self._cancellations[id] = Future()
            task = functools.partial(self._load, id, request, code, self._cancellations[id])
            self._session.background.submit(task)

        try:
            if size > MAX_PROGRAM_BYTES:
                raise ResourceExhausted(
                    f"the program has {size} bytes, past the limit of {MAX_PROGRAM_BYTES}; "
                    "pass its large constants as arguments"
                )
            self._session.uploads.stage(command, data, start, beside=len(request.options))
        except Error as error:
            self._replies.post_outcome(id, error)

    def _check_room(self) -> None:
        if len(self._executables) >= MAX_EXECUTABLES:
            raise ResourceExhausted(
                f"this session has reached its limit of {MAX_EXECUTABLES} executables; free some "
                "first, as with jax.clear_caches()"
            )
        if self._compiles >= MAX_WAITING_COMPILES:
            raise ResourceExhausted(
                f"this session has reached its limit of {MAX_WAITING_COMPILES} unfinished compiles"
            )

    def _load(self, id: int, request: Compile, code: Array, cancelled: Future[None]) -> None:
        session = self._session
        started = time.perf_counter()
        same_jaxlib = session.hello.jaxlib_version == session.backend.jaxlib_version
        try:
            options = read_options(request.options, session.backend, same_jaxlib)
            ask = functools.partial(self.callbacks.ask_partitioner, id)
            executable, optimized = session.host.compiler.compile(
                code.tobytes(),
                options,
                request.format,
                ask,
                session.token,
                session=session.id,
                cancelled=cancelled,
            )
        except Error as error:
            session.activity.measure(COMPILE, "a program that failed", started, ())
            with session.lock:
                self._compiles -= 1
                self._cancellations.pop(id, None)
                self._executables.pop(id, None)
            self._replies.post_outcome(id, without_server_frames(error))
            return
        cost = session.launcher.cost(executable)
        session.activity.measure(COMPILE, executable.description.name, started, cost.devices)
        with session.lock:
            self._compiles -= 1
            self._cancellations.pop(id, None)
            if id in self._executables:  # else the client gave up on it
                self._executables[id] = executable, cost
        reply = Reply(id=id, compiled=executable.description)
        reply.compiled.bytes_added = min(cost.growth, _MOST_BYTES)
        reply.compiled.bytes_at_peak = min(cost.peak, _MOST_BYTES)
        self._replies.stream(reply, [np.frombuffer(optimized, np.uint8)])

    def _analyze_cost(self, command: Command, _: memoryview) -> None:
        try:
            costs = self._executable(command.analyze_cost.executable)[0].cost_analysis()
        except Error as error:
            self._replies.post_outcome(command.id, error)
        else:
            self._replies.post(Reply(id=command.id, properties=properties.to_wire(costs)))

    def _execute(self, command: Command, _: memoryview) -> None:
        request, store = command.execute, self._store
        input_ids = request.inputs[:]
        output_ids = range(command.id, command.id + 1)
        donated_ids: Sequence[int] = ()
        try:
            executable, cost = self._executable(request.executable)
            output_ids = range(command.id, command.id + len(executable.output_types))
            if len(input_ids) != len(executable.input_types):
                raise InvalidArgument(
                    f"{executable.description.name} takes {len(executable.input_types)} inputs, "
                    f"but got {len(input_ids)}"
                )
            donated, kept = _donations(executable, request)
            donated_ids = [input_ids[position] for position in donated]
            inputs = store.lookup(input_ids)
            if store.may_be_full and not donated:  # a refusal would lose the donated inputs
                store.check_room()
            is_plain = not (request.completion or executable.callbacks or self.last_in_lane)
            if is_plain and all([tensor.state is READY for tensor in inputs]):  # noqa: C419 (faster)
                outputs, deferred = self._launch(executable, cost, inputs, donated, kept), None
            else:
                deferred = Deferred(self._session, executable, cost, request, inputs, donated, kept)
        except Error as error:
            store.release(donated_ids)
            store.declare_failed(output_ids, error)
            if request.completion:
                self._replies.post_outcome(request.completion, error)
            return
        if deferred is not None:
            deferred.submit(output_ids, donated_ids)
        else:
            if donated_ids:
                store.release(donated_ids)
            store.adopt(output_ids, executable.output_types, outputs)


def _donations(executable: Executable, request: Execute) -> tuple[Sequence[int], Sequence[int]]:
    """Among all devices' inputs: the positions that are consumed, and those exempted from it."""
    if not request.keep:
        return executable.donated, ()
    keep, count = set(request.keep), executable.parameter_count
    return (
        [position for position in executable.donated if position % count not in keep],
        [position for position in executable.donated if position % count in keep],
    )
