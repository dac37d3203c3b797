"""The Run command: a shortcut for what has been seen before, and an `Execution` for the rest."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from outboard_proto.errors import Error, InvalidArgument
from outboard_proto.framing import Array
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.operations_pb2 import Access, Operation
from outboard_proto.v1.ops_pb2 import OpReply, Run
from outboard_proto.v1.outboard_pb2 import Reply
from outboard_server import graphs
from outboard_server.eager import routines
from outboard_server.eager.execution import Execution, as_error, check_state, state_spec
from outboard_server.eager.objects import Objects
from outboard_server.eager.ordering import Effects, Turns
from outboard_server.eager.plans import Plan
from outboard_server.eager.routines import Routine
from outboard_server.eager.variables import Handle, Key
from outboard_server.launcher import Cost
from outboard_server.monitoring.activity import COMPILE
from outboard_server.ops import BoundOp, Fact
from outboard_server.tensors import FAILED, READY, Buffer, Memory, Tensor, TensorType, tensor_type
from outboard_server.xla.executables import Executable

if TYPE_CHECKING:
    from outboard_server.session import Session

MAX_OUTPUTS = 2 * graphs.MAX_INTERFACE + 1  # a function's, with all that it records
CACHE_ENTRIES = 1024
_MAX_KEY_BYTES = 4096


class Runs:
    """One for each session, used under its lock."""

    def __init__(self, session: Session, objects: Objects) -> None:
        self.session = session
        self.plans = session.host.ops.plans
        self.variables = session.host.ops.variables
        self.turns = Turns()
        self.effects = Effects()
        self.failed_updates: dict[Key, Error] = {}
        self.private: set[Key] = set()
        self._objects = objects
        self._store = session.store
        self._launch = session.launcher.launch
        self._random = graphs.RandomStreams()
        self._shortcuts: dict[Hashable, tuple[Executable, Cost, Routine]] = {}
        self._plans: dict[Hashable, Plan] = {}  # the cache keeps large ones only while in use
        self._routines: dict[Hashable, Routine] = {}
        self._inferred: dict[Hashable, list[TensorType]] = {}
        self._compiling: dict[Hashable, list[Callable[[Plan | Error], None]]] = {}

    def run(self, id: int, request: Run) -> None:
        operation, store = request.operation, self._store
        key = operation.SerializeToString()
        try:
            inputs = store.lookup(request.inputs[:])
            if store.may_be_full and not _is_update(operation):
                store.check_room()
            known = self._shortcuts.get(
                (key, *[each.state is READY and each.type for each in inputs])
            )
            if known is not None:
                executable, cost, _ = known
                buffers = self._launch(executable, cost, inputs, (), executable.donated)
        except Error as error:
            self._refuse(id, request, None, error)
            return
        if known is None:
            self._submit(id, request, key, inputs)
        else:
            store.adopt(range(id, id + len(buffers)), executable.output_types, buffers)
            if request.report:
                self.report_cost(id, cost)

    def report_cost(self, id: int, outcome: Cost | Error | None) -> None:
        if isinstance(outcome, Error):
            self.session.replies.post_outcome(id, outcome)
            return
        added, peak = (0, 0) if outcome is None else (outcome.growth, outcome.peak)
        self.session.replies.post(Reply(id=id, op=OpReply(bytes_added=added, bytes_at_peak=peak)))

    def _submit(self, id: int, request: Run, key: bytes, inputs: list[Tensor]) -> None:
        operation = request.operation
        routine = answers = state = None
        try:
            routine = self._routine(operation, key, len(inputs))
            # Taken now, so that a seed's sequence follows program order whatever must wait.
            if routine.draws and not routine.replays:
                state = self._random.take(routine.draws)
            for tensor in inputs:
                if tensor.state is FAILED:
                    raise tensor.error.anew()
            memory = self._choose_memory(operation, routine, inputs)
            types = self._output_types(operation, routine, inputs, memory)
            if routine.op and routine.op.specs_only and memory:
                arrays = self.read_specs(routine.op, [tensor.type.spec for tensor in inputs])
                answers = None if arrays is None else self.put(arrays, memory)
        except Exception as fault:
            name = routine.name if routine else "an operation"
            self._refuse(id, request, routine, as_error(name, fault))
            return
        ids = range(id, id + len(types))
        if answers is not None:
            self._store.adopt(ids, *answers)
            if request.report:
                self.report_cost(id, None)
            return
        is_plain = not (routine.static or routine.reads or routine.has_effects or state is not None)
        shortcut = key if is_plain and len(key) <= _MAX_KEY_BYTES else None
        execution = Execution(self, id, routine, memory, state, operation.record, shortcut)
        execution.reply_id = id if request.report else None
        execution.submit(inputs, self._store.declare(ids, types))

    def _refuse(self, id: int, request: Run, routine: Routine | None, error: Error) -> None:
        operation = request.operation
        if request.report:
            self.report_cost(id, error)
        count = (
            routine.output_count if routine else int(operation.access.action == Access.ACTION_READ)
        )
        if operation.HasField("output_count"):
            count = min(operation.output_count, MAX_OUTPUTS)
        if routine is None:
            if not count:
                self.effects.report(id, error)
        elif routine.has_effects:
            Execution(self, id, routine, None, None).submit([], (), error)
        self._store.declare_failed(range(id, id + count), error)

    def _routine(self, operation: Operation, key: bytes, input_count: int) -> Routine:
        routine = self._routines.get((key, input_count))
        if routine is None:
            routine = routines.resolve(operation, input_count, self._objects)
            if len(key) <= _MAX_KEY_BYTES and not operation.HasField("access"):
                _remember(self._routines, (key, input_count), routine)
        return routine

    def _choose_memory(
        self, operation: Operation, routine: Routine, inputs: list[Tensor]
    ) -> Memory | None:
        """None if the first input decides, and does not know its place yet."""
        if operation.HasField("access"):
            return self._objects.get(operation.access.variable, "variable", Handle).memory
        if operation.HasField("device"):
            return self.memory(operation.device)
        if not inputs:
            return routine.reads[0][1].memory if routine.reads else self.memory(None)
        first = inputs[0].type.memory
        return first and self.memory(first.device_id)

    def _output_types(
        self, operation: Operation, routine: Routine, inputs: list[Tensor], memory: Memory | None
    ) -> list[TensorType]:
        key = (routine, memory, operation.record, *[tensor.type for tensor in inputs])
        if (types := self._inferred.get(key)) is None:
            specs = _infer(routine, [tensor.type.spec for tensor in inputs], operation.record)
            types = [tensor_type(spec, memory) for spec in specs]
            if not operation.HasField("access") and operation.ByteSize() <= _MAX_KEY_BYTES:
                _remember(self._inferred, key, types)
        if operation.HasField("output_count") and operation.output_count != len(types):
            raise InvalidArgument(
                f"{routine.name} has {len(types)} outputs, not {operation.output_count}"
            )
        return types

    def memory(self, device_id: int | None) -> Memory:
        """A device's default memory. With no id, the first device's."""
        backend = self.session.backend
        if device_id is None:
            return backend.memories[0]
        return backend.default_memory(device_id)

    def read_specs(self, op: BoundOp, specs: Sequence[TensorSpec | None]) -> list[Array] | None:
        """The results of an op such as Shape, if enough is known of its inputs."""
        known = [Fact(spec) for spec in specs if spec is not None]
        facts = op.infer(known) if len(known) == len(specs) else [Fact(TensorSpec(None))]
        arrays = [fact.value for fact in facts if fact.value is not None]
        return arrays if len(arrays) == len(facts) else None

    def put(self, arrays: Sequence[Array], memory: Memory) -> tuple[list[TensorType], list[Buffer]]:
        types = [tensor_type(TensorSpec(array.shape, array.dtype), memory) for array in arrays]
        make, put = self.session.space.make, self.session.backend.put
        return types, [
            make("an op's result", type, functools.partial(put, np.array(array), type))
            for array, type in zip(arrays, types, strict=True)
        ]

    def offer(
        self,
        key: Hashable,
        routine: Routine,
        inputs: Sequence[Tensor],
        executable: Executable,
        cost: Cost,
    ) -> None:
        # A function's id may have been released, and even taken again, since the command came.
        if self._routines.get((key, len(inputs))) is routine:
            _remember(
                self._shortcuts, (key, *[each.type for each in inputs]), (executable, cost, routine)
            )

    def compile(
        self,
        key: Hashable,
        routine: Routine,
        make: Callable[[], Plan],
        then: Callable[[Plan | Error], None],
    ) -> None:
        """Make a plan in the background, once for all the commands that wait for it."""

        def task() -> None:
            outcome: Plan | Error
            started, devices = time.perf_counter(), list[int]()
            try:
                outcome = make()
                devices += outcome.executable.description.device_ids
            except Exception as fault:
                outcome = as_error(routine.name, fault)
            self.session.activity.measure(COMPILE, routine.program_name, started, devices)
            with self.session.lock:
                if isinstance(outcome, Plan):
                    _remember(self._plans, key, outcome)
                for waiter in self._compiling.pop(key, ()):
                    waiter(outcome)

        if key not in self._compiling:
            self._compiling[key] = []
            self.session.background.submit(task)
        self._compiling[key].append(then)

    def report(self, id: int, routine: Routine, error: Error) -> None:
        """An update with no output to fail fails the next read. Call this in its turn."""
        self.effects.report(id, error)
        for handle in () if routine.output_count else routine.writes:
            _remember(self.failed_updates, handle.key, error)

    def raise_failed_update(self, key: Key) -> None:
        if failure := self.failed_updates.pop(key, None):
            raise failure.anew()

    def delete(self, handle: Handle) -> None:
        handle.check_writable()
        self.variables.delete(handle.key)
        self.failed_updates.pop(handle.key, None)

    def end_private(self, handle: Handle) -> None:
        """Free a private variable after the accesses that were sent earlier."""
        self.turns.after(handle.key, lambda: self._end_private(handle))

    def _end_private(self, handle: Handle) -> None:
        handle.ended = True
        self.private.discard(handle.key)
        self.delete(handle)

    def forget(self, function: Routine) -> None:
        def is_other(routine: Routine) -> bool:
            return function is not routine and function is not routine.function

        self._routines = {key: each for key, each in self._routines.items() if is_other(each)}
        self._shortcuts = {key: each for key, each in self._shortcuts.items() if is_other(each[2])}
        self._inferred.clear()

    def clear(self) -> None:
        for key in self.private:
            self.variables.delete(key)
        for held in (self._plans, self._shortcuts, self._routines, self._inferred, self._compiling):
            held.clear()
        self.turns.clear()
        self.effects.clear()


def _is_update(operation: Operation) -> bool:
    return operation.HasField("access") and operation.access.action != Access.ACTION_READ


def _infer(
    routine: Routine, given: list[TensorSpec | None], record: bool
) -> Sequence[TensorSpec | None]:
    if routine.replays:
        check_state(routine, given.pop())
    for position, handle in routine.reads:
        given.insert(position, handle.spec)
    specs = [spec for spec in given if spec is not None]
    outputs = [*routine.infer(specs)] if len(specs) == len(given) else [None] * routine.output_count
    if not record:
        return outputs
    if not isinstance(routine.identity, graphs.Graph):
        raise InvalidArgument(f"only a function can record, unlike {routine.name}")
    state = [state_spec(routine)] if routine.draws else []
    return [*outputs, *(handle.spec for _, handle in routine.reads), *state]


def _remember(cache: dict[Any, Any], key: Hashable, value: Any) -> None:
    """First in, first out: a hit then costs nothing but the lookup."""
    if len(cache) >= CACHE_ENTRIES and key not in cache:
        del cache[next(iter(cache))]
    cache[key] = value
