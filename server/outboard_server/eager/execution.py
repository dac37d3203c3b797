"""One Run that cannot be dispatched in a single step.

It waits for its inputs, for its turn with its variables, for static operands' values, for its
program and for that program's checks, in this order. Every method runs under the session's lock,
and whatever would block goes to the background and comes back through `_resume`.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from outboard_proto.errors import Aborted, Error, Internal, InvalidArgument, ResourceExhausted
from outboard_proto.framing import Array
from outboard_proto.shapes import TensorSpec
from outboard_server.eager.ordering import Turn
from outboard_server.eager.plans import Plan
from outboard_server.eager.routines import Routine
from outboard_server.eager.variables import Value
from outboard_server.launcher import Cost
from outboard_server.ops.facts import check_static_size
from outboard_server.store import Job
from outboard_server.tensors import Buffer, Memory, Storage, Tensor, TensorType
from outboard_server.xla.errors import translate

if TYPE_CHECKING:
    from outboard_server.eager.runs import Runs

MAX_CONFLICTS = 256
"""How often an update starts again because another session changed its variables meanwhile."""


def as_error(name: str, fault: Exception) -> Error:
    """A fault in one command is that command's failure, and not the session's."""
    if isinstance(fault, Error | MemoryError):
        return translate(fault)
    return Internal(f"{name} failed on the server: {fault!r}")


class Execution:
    def __init__(
        self,
        runs: Runs,
        id: int,
        routine: Routine,
        memory: Memory | None,
        state: Array | None,
        record: bool = False,
        shortcut: Hashable = None,
    ) -> None:
        """`shortcut` is the key under which to offer the program to later commands."""
        self.reply_id: int | None = None
        """Of the request that wants to know what it costs."""
        self._cost: Cost | None = None
        self._runs, self._id = runs, id
        self._session = runs.session
        self._routine = routine
        self._memory = memory
        self._state = state
        self._record = record
        self._shortcut = shortcut
        self._values: list[Value] = []
        self._conflicts = 0
        self._turn: Turn | None = None
        self._effect: int | None = None
        self._is_submitted = self._has_turn = False
        self._failure: Error | None = None
        self._awaited = 1  # the inputs, and the turn if it takes one

    def submit(
        self, inputs: list[Tensor], outputs: Sequence[Tensor], refusal: Error | None = None
    ) -> None:
        routine, runs = self._routine, self._runs
        self._job = Job(inputs, outputs, lambda job: self._resume(self._arrive), self._end)
        self._job.error = refusal
        self._input_count = len(inputs)
        if routine.has_effects:
            self._effect = runs.effects.begin()
        handles = [*(handle for _, handle in routine.reads), *routine.writes, routine.deletes]
        if keys := list({handle.key for handle in handles if handle}):
            self._awaited += 1
            self._turn = Turn(keys, self._on_turn)
            # It joins first, so that it has a turn to leave whenever the job ends.
            runs.turns.join(self._turn)
        self._is_submitted = True
        snapshot = () if routine.writes else self._values
        self._session.store.submit(self._job)
        self._keep_counted(snapshot)

    def _keep_counted(self, snapshot: Sequence[Value]) -> None:
        """While a reader waits, its variables may be assigned, and then only it has the values."""
        for value in () if self._job.ended else snapshot:
            self._session.store.hold_for(self._job, value.storage.type, value.storage)

    def _resume(self, step: Callable[..., None], *arguments: Any) -> None:
        if self._job.ended:
            return
        try:
            step(*arguments)
        except Exception as fault:
            self._fail(as_error(self._routine.name, fault))

    def _fail(self, error: Error) -> None:
        if self._is_submitted:
            self._session.store.abort(self._job, error)
        else:
            self._job.error = error

    def _on_turn(self) -> None:
        self._has_turn = True
        if self._failure is None:
            self._resume(self._begin_turn)
        else:
            self._end(self._failure)

    def _begin_turn(self) -> None:
        routine = self._routine
        if not (routine.writes or routine.deletes):
            # A reader needs only its snapshot, so it holds up nobody while it waits for inputs.
            assert self._turn is not None
            if routine.graph is None:
                self._runs.raise_failed_update(routine.reads[0][1].key)
            self._take_snapshot()
            if self._is_submitted:
                self._keep_counted(self._values)
            self._runs.turns.leave(self._turn)
        self._arrive()

    def _take_snapshot(self) -> None:
        self._values = self._runs.variables.snapshot([handle for _, handle in self._routine.reads])
        now = time.monotonic()
        for value in self._values:
            value.storage.last_used = now

    def _arrive(self) -> None:
        self._awaited -= 1
        if not self._awaited:
            self._attempt()

    def _attempt(self) -> None:
        routine, backend = self._routine, self._session.backend
        if routine.writes:
            self._take_snapshot()
        arguments = self._job.inputs[: self._input_count]
        for (position, _), value in zip(routine.reads, self._values, strict=True):
            arguments.insert(position, Tensor.of(value.storage))
        if self._memory is None:
            device_id = arguments[0].memory.device_id if arguments else None
            self._memory = self._runs.memory(device_id)
        if routine.deletes:
            self._runs.delete(routine.deletes)
            self._finish([], [])
        elif routine.op and routine.op.specs_only:
            arrays = self._runs.read_specs(routine.op, [tensor.spec for tensor in arguments])
            assert arrays is not None
            self._finish(*self._runs.put(arrays, self._memory))
        elif routine.graph is None:
            arguments = self._placed(arguments)
            storages = list(map(self._session.store.share, arguments))
            self._finish([each.type for each in arguments], storages)
        else:
            for position in routine.static:
                check_static_size(f"{routine.name}: input {position}", arguments[position].spec)
            static = [arguments[position].contents for position in routine.static]
            if static and not all(map(backend.is_computed, static)):
                self._when_read(static, functools.partial(self._find_plan, arguments))
            else:
                self._find_plan(arguments, list(map(backend.read, static)))

    def _when_read(self, buffers: list[Buffer], then: Callable[[list[Array]], None]) -> None:
        session = self._session

        def read() -> None:
            try:
                arrays = list(map(session.backend.read, buffers))
            except Error as error:
                with session.lock:
                    self._fail(error)
            else:
                with session.lock:
                    self._resume(then, arrays)

        assert self._memory is not None
        session.background.submit(read, ("values", self._memory.device_id))

    def _placed(self, tensors: list[Tensor]) -> list[Tensor]:
        memory, session = self._memory, self._session
        assert memory is not None
        return [
            tensor
            if tensor.type.memory is memory
            else session.store.hold_for(self._job, *session.uploads.copy(tensor, memory))
            for tensor in tensors
        ]

    def _find_plan(self, arguments: list[Tensor], static: list[Array]) -> None:
        routine, memory = self._routine, self._memory
        assert memory is not None
        given = arguments[:-1] if routine.replays else arguments
        values = [array.tobytes() for array in static]
        key = (
            routine.identity,
            routine.program_name,
            memory,
            *[tensor.type for tensor in given],
            *values,
        )
        if (plan := self._runs.plans.find(key)) is not None:
            self._launch(arguments, plan)
            return
        specs = [tensor.spec for tensor in given]
        # On the CPU the arrays are views, of buffers that this command may not outlive.
        by_position = {i: array.copy() for i, array in zip(routine.static, static, strict=True)}

        def then(outcome: Plan | Error) -> None:
            if isinstance(outcome, Error):
                self._fail(outcome)
            else:
                self._resume(self._launch, arguments, outcome)

        session = self._session
        make = functools.partial(
            self._runs.plans.make,
            *(key, routine, specs, by_position, memory.device_id, session.token),
            session=session.id,
            cancelled=session.ended,
        )
        self._runs.compile(key, routine, make, then)

    def _launch(self, arguments: list[Tensor], plan: Plan) -> None:
        session, executable = self._session, plan.executable
        assert self._memory is not None
        placed = self._placed(arguments)
        self._cost = cost = session.launcher.cost(executable)
        if self._shortcut and not plan.failure and placed == arguments:
            self._runs.offer(self._shortcut, self._routine, arguments, executable, cost)
        recorded = self._values if self._record else ()
        extra = self._placed([Tensor.of(value.storage) for value in recorded])
        if self._state is not None:
            (type,), (buffer,) = self._runs.put([self._state], self._memory)
            placed.append(session.store.hold_for(self._job, type, buffer))
            extra += placed[-1:] if self._record else []
        buffers = session.launcher.launch(executable, cost, placed, (), executable.donated)
        types = executable.output_types
        if (failure := plan.failure) is None:
            self._finish(types, buffers, extra)
            return

        def check(flags: list[Array]) -> None:
            if error := failure(flags[0]):
                raise error
            self._finish(types[:-1], buffers[:-1], extra)

        if session.backend.is_computed(buffers[-1]):
            check([session.backend.read(buffers[-1])])
        else:
            self._when_read(buffers[-1:], check)

    def _finish(
        self, types: Sequence[TensorType], buffers: Sequence[Buffer], extra: Sequence[Tensor] = ()
    ) -> None:
        routine, count = self._routine, self._routine.output_count
        if routine.writes and not self._commit(types[count:], buffers[count:]):
            return
        # The outputs come first: they exist by the time a Sync is answered.
        report = functools.partial(self._runs.effects.report, self._id)
        self._job.on_failure = report if self._effect is not None else None
        self._session.store.finish(
            self._job,
            [*types[:count], *(tensor.type for tensor in extra)],
            [*buffers[:count], *map(self._session.store.share, extra)],
        )
        self._end()

    def _commit(self, types: Sequence[TensorType], buffers: Sequence[Buffer]) -> bool:
        routine = self._routine
        pairs = zip(routine.reads, self._values, strict=True)
        read = {handle: value for (_, handle), value in pairs}
        writes = [
            (handle, buffer if isinstance(buffer, Storage) else Storage(type, buffer))
            for handle, type, buffer in zip(routine.writes, types, buffers, strict=True)
        ]
        if self._runs.variables.commit(read, writes, self._session.space.account):
            if routine.graph is None:
                self._runs.failed_updates.pop(routine.writes[0].key, None)
            return True
        self._conflicts += 1
        if self._conflicts >= MAX_CONFLICTS:
            raise Aborted(
                f"{routine.name} changed nothing: other sessions updated its variables first, "
                f"{MAX_CONFLICTS} times running"
            )

        self._session.later(functools.partial(self._resume, self._attempt), "conflicts")
        return False

    def _end(self, error: Error | None = None) -> None:
        runs = self._runs
        # These close cycles, in which buffers would stay until Python's collector ran.
        self._values = []
        self._job.start, self._job.on_failure = _never, None
        if error is not None and self._routine.writes and not self._has_turn:
            self._failure = error  # reads that were sent earlier must not learn of it
            return
        is_told = self.reply_id is not None and isinstance(error, ResourceExhausted)
        if self.reply_id is not None:
            runs.report_cost(self.reply_id, error or self._cost)
            self.reply_id = None
        if error is not None and self._effect is not None and not is_told:
            runs.report(self._id, self._routine, error)
        if (turn := self._turn) is not None:
            self._turn = None
            runs.turns.leave(turn)
        if self._effect is not None:
            runs.effects.end(self._effect)


def _never(job: Job) -> None:
    raise Internal("a job that has ended cannot start")


def state_spec(routine: Routine) -> TensorSpec:
    return TensorSpec([len(routine.draws), 2], "uint32")


def check_state(routine: Routine, given: TensorSpec | None) -> None:
    if given is not None and not state_spec(routine).admits(given):
        raise InvalidArgument(
            f"the last input of {routine.name} is the random state that the call recorded, "
            f"which is {state_spec(routine)} and not {given}"
        )
