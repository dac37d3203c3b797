"""Commands that compile programs and run them."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from outboard_proto import properties
from outboard_proto.errors import Error, InvalidArgument, NotFound, ResourceExhausted
from outboard_proto.framing import Array
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.outboard_pb2 import Command, Reply
from outboard_proto.v1.programs_pb2 import Compile, Execute
from outboard_server.commands.callbacks import Callbacks, without_server_frames
from outboard_server.store import Job
from outboard_server.tensors import READY, Buffer, Tensor
from outboard_server.xla.executables import Executable
from outboard_server.xla.options import read_options
from outboard_server.xla.programs import MAX_PROGRAM_BYTES

if TYPE_CHECKING:
    from outboard_server.session import Handler, Session


class ProgramCommands:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._store = session.store
        self._replies = session.replies
        self._executables: dict[int, Executable | None] = {}  # None while it compiles
        self._last_in_lane: dict[int | str, Job] = {}  # of executions with host callbacks
        self._sharded_launches = 0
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

    def clear(self) -> None:
        self._executables.clear()
        self._last_in_lane.clear()

    def _executable(self, id: int) -> Executable:
        if (executable := self._executables.get(id)) is None:
            raise NotFound(f"no executable has id {id}; is it released, or still compiling?")
        return executable

    def _compile(self, command: Command, data: memoryview) -> None:
        id, size = command.id, command.data_size + command.more_size
        if id in self._executables:
            raise InvalidArgument(f"id {id} is already in use")
        request = Compile(format=command.compile.format, options=command.compile.options)

        def start(code: Array) -> None:
            self._executables[id] = None
            task = functools.partial(self._load, id, request, code)
            self._session.background.submit(task)

        try:
            if size > MAX_PROGRAM_BYTES:
                raise ResourceExhausted(
                    f"the program has {size} bytes, past the limit of {MAX_PROGRAM_BYTES}; "
                    "pass its large constants as arguments"
                )
            self._session.uploads.receive(command, data, TensorSpec([size], np.uint8), start)
        except Error as error:
            self._replies.post_outcome(id, error)

    def _load(self, id: int, request: Compile, code: Array) -> None:
        session = self._session
        same_jaxlib = session.hello.jaxlib_version == session.backend.jaxlib_version
        try:
            options = read_options(request.options, session.backend, same_jaxlib)
            ask = functools.partial(self.callbacks.ask_partitioner, id)
            executable, optimized = session.host.compiler.compile(
                code.tobytes(), options, request.format, ask, session.token
            )
        except Error as error:
            with session.lock:
                self._executables.pop(id, None)
            self._replies.post_outcome(id, without_server_frames(error))
            return
        with session.lock:
            if id in self._executables:  # else the client gave up on it
                self._executables[id] = executable
        reply = Reply(id=id, compiled=executable.description)
        self._replies.stream(reply, [np.frombuffer(optimized, np.uint8)])

    def _analyze_cost(self, command: Command, _: memoryview) -> None:
        try:
            costs = self._executable(command.analyze_cost.executable).cost_analysis()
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
            executable = self._executable(request.executable)
            output_ids = range(command.id, command.id + len(executable.output_types))
            if len(input_ids) != len(executable.input_types):
                raise InvalidArgument(
                    f"{executable.description.name} takes {len(executable.input_types)} inputs, "
                    f"but got {len(input_ids)}"
                )
            donated, kept = _donations(executable, request)
            donated_ids = [input_ids[position] for position in donated]
            inputs = store.lookup(input_ids)
            is_plain = not (request.completion or executable.callbacks or self._last_in_lane)
            outputs = None
            if is_plain and all([tensor.state is READY for tensor in inputs]):  # noqa: C419 (faster)
                outputs = self._run(executable, self._arguments(executable, inputs, donated, kept))
        except Error as error:
            store.release(donated_ids)
            store.declare_failed(output_ids, error)
            if request.completion:
                self._replies.post_outcome(request.completion, error)
            return
        if outputs is None:
            self._submit(executable, request, inputs, output_ids, donated_ids)
        else:
            if donated_ids:
                store.release(donated_ids)
            store.adopt(output_ids, executable.output_types, outputs)

    def launch(self, executable: Executable, inputs: Sequence[Tensor]) -> list[Buffer]:
        """Dispatch a program that has no effects on ready inputs, and consume none of them."""
        return self._run(executable, self._arguments(executable, inputs, (), executable.donated))

    def _run(self, executable: Executable, arguments: list[Buffer]) -> list[Buffer]:
        started = time.perf_counter()
        outputs = executable.run(arguments)
        self._session.clock.dispatched(started, outputs)
        return outputs

    def _arguments(
        self,
        executable: Executable,
        inputs: Sequence[Tensor],
        donated: Sequence[int],
        kept: Sequence[int],
    ) -> list[Buffer]:
        """XLA consumes every donated parameter, so one that is still needed goes as a copy."""
        executable.check_inputs(inputs)
        self._session.executions += 1
        if executable.is_sharded:
            self._sharded_launches += 1
            self._session.host.sharded_launches += 1
        buffers = [tensor.buffer for tensor in inputs]
        if donated or kept:
            being_read = self._session.downloads.being_read()
            needed = [
                position
                for position in donated
                if (tensor := inputs[position]).holds > 1 or tensor.shared or tensor in being_read
            ]
            for position in (*needed, *kept):
                tensor = inputs[position]
                buffers[position] = self._session.backend.copy(tensor.buffer, tensor.memory)
        return buffers

    def _blocks_others(self, executable: Executable) -> Callable[[], bool]:
        """Tells whether another session has since launched a program that must wait for this."""

        def launches_by_others() -> int:
            return self._session.host.sharded_launches - self._sharded_launches

        before = launches_by_others()
        return lambda: executable.is_sharded and launches_by_others() > before

    def _submit(
        self,
        executable: Executable,
        request: Execute,
        inputs: list[Tensor],
        output_ids: Sequence[int],
        donated_ids: Sequence[int],
    ) -> None:
        """Run later, or on another thread, or with a report when the program has ended."""
        session, store, completion = self._session, self._store, request.completion
        donated, kept = _donations(executable, request)
        # Each device of a sharded program holds one of XLA's few threads while it calls back.
        lane = request.lane if not executable.is_sharded else "sharded"

        def report(error: Error | None = None) -> None:
            if self._last_in_lane.get(lane) is job:
                del self._last_in_lane[lane]
            if completion:
                self._replies.post_outcome(completion, error)

        def await_end(wait: Callable[[], None]) -> None:
            try:
                wait()
            except Error as error:
                report(error)
            else:
                report()

        def run(arguments: list[Buffer]) -> list[Buffer]:
            if not (completion or executable.callbacks):
                return self._run(executable, arguments)
            started = time.perf_counter()
            if executable.callbacks:
                callback = functools.partial(
                    self.callbacks.call_host, completion, self._blocks_others(executable)
                )
                outputs = executable.run_with_callbacks(arguments, callback)
            else:
                outputs, wait = executable.run_tracked(arguments)
                device_id = executable.description.device_ids[0]
                session.background.submit(functools.partial(await_end, wait), device_id)
            session.clock.dispatched(started, outputs)
            return outputs

        def run_in_background(arguments: list[Buffer]) -> None:
            try:
                outputs = run(arguments)
            except Error as error:
                with session.lock:
                    store.abort(job, without_server_frames(error))
            else:
                with session.lock:
                    if executable.callbacks:
                        report()
                    store.finish(job, executable.output_types, outputs)

        def start(job: Job) -> None:
            arguments = self._arguments(executable, job.inputs, donated, kept)
            if executable.callbacks:
                session.background.submit(functools.partial(run_in_background, arguments))
            elif self._last_in_lane:
                # XLA may hold a dispatch until a callback has returned, and the callback's result
                # needs the stream's thread and the session's lock.
                session.background.submit(
                    functools.partial(run_in_background, arguments), "dispatch"
                )
            else:
                store.finish(job, executable.output_types, run(arguments))

        outputs = store.declare(output_ids, executable.output_types)
        job = Job(inputs, outputs, start, report)
        # A token only orders effects. Were it to fail, so would every later ordered effect.
        job.fallbacks = [(outputs[position], token) for position, token in executable.spare_tokens]
        if executable.callbacks:
            job.after = self._last_in_lane.get(lane)
            self._last_in_lane[lane] = job
        store.submit(job, consuming=donated_ids)


def _donations(executable: Executable, request: Execute) -> tuple[Sequence[int], Sequence[int]]:
    """Among all devices' inputs: the positions that are consumed, and those exempted from it."""
    if not request.keep:
        return executable.donated, ()
    keep, count = set(request.keep), executable.parameter_count
    return (
        [position for position in executable.donated if position % count not in keep],
        [position for position in executable.donated if position % count in keep],
    )
