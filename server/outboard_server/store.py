"""One session's tensors, and the jobs that wait for them.

The store does no I/O and takes no lock; its owner calls it from one thread at a time.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from outboard_proto.errors import (
    Cancelled,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
)
from outboard_server.agenda import Agenda
from outboard_server.tensors import (
    FAILED,
    PENDING,
    READY,
    RELEASED,
    UNKNOWN,
    Buffer,
    Storage,
    Tensor,
    TensorType,
)

MAX_TENSORS = 1 << 22
MAX_IDS = MAX_TENSORS + (1 << 20)
"""A refused command still makes failed tensors, so past this only the session's end will do."""
MAX_WAITING_JOBS = 1 << 20
_TRIFLE_BYTES = 256
_BULKY_BYTES = 32 << 20
_serials = itertools.count(1)


@dataclass(eq=False, slots=True)
class Job:
    """Work that starts once its inputs are ready.

    `start` either raises, or sees to it that `finish` or `abort` is called, then or later. If an
    input fails, the job never starts and its outputs fail with the same error.
    """

    inputs: list[Tensor]
    outputs: Sequence[Tensor]
    start: Callable[[Job], None]
    on_failure: Callable[[Error], None] | None = None
    fallbacks: Sequence[tuple[Tensor, Buffer]] = ()  # outputs that take these rather than fail
    after: Job | None = None  # must end first, well or badly
    successor: Job | None = None
    missing: int = 0
    error: Error | None = None
    started: bool = False
    ended: bool = False


class TensorStore:
    def __init__(
        self,
        own_bytes: list[int],
        hold: Callable[[Storage], None],
        drop: Callable[[Storage], None],
        free_bulky: Callable[[list[Buffer]], None] = list.clear,
    ) -> None:
        """It counts its tensors' own buffers in `own_bytes`, by pool, and reports storages.

        `free_bulky` gets the last reference to each large buffer, in a list to clear.
        """
        self._free_bulky = free_bulky
        self._own_bytes = own_bytes
        self._hold_storage, self._drop_storage = hold, drop
        self.trifles: list[Buffer] = []
        """Released buffers that are too small to matter, for the owner to free when it has time."""
        self.may_be_full = False
        """If not, `check_room` can be skipped."""
        self._tensors: dict[int, Tensor] = {}
        self._promised: set[int] = set()  # pending ids whose buffers the client owes
        self._jobs: set[Job] = set()
        self._runnable = Agenda(self._consider)

    def __len__(self) -> int:
        return len(self._tensors)

    def __contains__(self, id: int) -> bool:
        return id in self._tensors

    def check_room(self) -> None:
        """For a command that makes tensors, and that loses nothing if it is refused."""
        self.may_be_full = len(self._tensors) >= MAX_TENSORS
        if self.may_be_full:
            raise ResourceExhausted(
                f"this session has reached its limit of {MAX_TENSORS} tensors, failed and empty "
                "ones included; free some first"
            )

    def lookup(self, ids: Iterable[int]) -> list[Tensor]:
        try:
            return list(map(self._tensors.__getitem__, ids))
        except KeyError as missing:
            raise NotFound(f"no tensor has id {missing}; was it released or donated?") from None

    def adopt(
        self, ids: Sequence[int], types: Sequence[TensorType], buffers: Sequence[Buffer]
    ) -> None:
        """Make tensors from buffers, with the buffers' own types."""
        self._add(ids, map(Tensor, types, buffers))
        own_bytes = self._own_bytes
        for type in types:
            own_bytes[type.pool] += type.nbytes

    def adopt_shared(self, id: int, storage: Storage) -> None:
        self._add([id], [Tensor.of(storage)])
        self._hold_storage(storage)

    def hold_for(self, job: Job, type: TensorType, buffer: Buffer) -> Tensor:
        """Make a tensor with no id, which lasts as long as a job that has started."""
        tensor = Tensor(type)
        self._attach(tensor, type, buffer)
        job.inputs.append(tensor)
        return tensor

    def share(self, tensor: Tensor) -> Storage:
        """Let others hold a ready tensor's buffer. It is never donated again."""
        storage = self.lend(tensor)
        storage.is_shared = True
        return storage

    def lend(self, tensor: Tensor) -> Storage:
        """Put a ready tensor's buffer where another thread can move it off the device."""
        if (storage := tensor.storage) is None:
            type = tensor.type
            tensor.keep_in(storage := Storage(type, tensor.buffer, is_shared=False))
            self._hold_storage(storage)
            self._own_bytes[type.pool] -= type.nbytes
        return storage

    def take_back(self, tensor: Tensor) -> None:
        """End the loan of a tensor whose storage is pinned, unless it has been shared since."""
        storage = tensor.storage
        if (
            storage is not None
            and not (storage.is_shared or storage.is_leaving)
            and storage.pins == 1
        ):
            tensor.buffer, tensor.storage = storage.contents, None
            storage.contents = None
            self._own_bytes[tensor.type.pool] += tensor.type.nbytes
            self._drop_storage(storage)

    def sole_holders(self, pool: int) -> set[Tensor]:
        """The tensors that have a buffer of their own in a pool."""
        inputs = (tensor for job in self._jobs for tensor in job.inputs)
        return {
            tensor
            for tensor in itertools.chain(self._tensors.values(), inputs)
            if tensor.state is READY
            and not tensor.storage
            and tensor.type.pool == pool
            and tensor.type.nbytes
        }

    @property
    def job_count(self) -> int:
        return len(self._jobs)

    def has_jobs_under_way(self) -> bool:
        """Whether some job will end, and let go of its inputs, with no more from the client."""
        return any(job.started for job in self._jobs)

    def declare(self, ids: Sequence[int], types: Iterable[TensorType]) -> list[Tensor]:
        """Make pending tensors, for a job to fill."""
        tensors = list(map(Tensor, types))
        self._add(ids, tensors)
        return tensors

    def declare_failed(self, ids: Sequence[int], error: Error) -> None:
        for tensor in self.declare(ids, [UNKNOWN] * len(ids)):
            self._fail(tensor, error)

    def promise(self, id: int, type: TensorType) -> None:
        """Make a pending tensor, for the client to `attach` or `fail`."""
        self.declare([id], [type])
        self._promised.add(id)

    def promised(self, id: int) -> Tensor:
        (tensor,) = self.lookup([id])
        if id not in self._promised:
            what = "has failed" if tensor.state is FAILED else "already has its value"
            raise FailedPrecondition(f"only a pending tensor takes a value, but this one {what}")
        return tensor

    def attach(self, id: int, type: TensorType, buffer: Buffer) -> None:
        tensor = self.promised(id)
        check_fit(tensor.type, type)
        self._promised.remove(id)
        self._attach(tensor, type, buffer)
        self._runnable.run()

    def redeem(self, id: int) -> Tensor:
        """Take over a promise, for a job to keep."""
        tensor = self.promised(id)
        self._promised.remove(id)
        return tensor

    def fail(self, id: int, error: Error) -> None:
        """Fail a promised tensor. Any other keeps its state."""
        if id in self._promised:
            self._promised.remove(id)
            self._fail(self._tensors[id], error)
            self._runnable.run()

    def release(self, ids: Sequence[int]) -> None:
        if self._promised:
            for id in self._promised.intersection(ids):
                self.fail(id, Cancelled("a pending tensor was released before it got its value"))
        pop = self._tensors.pop
        self._drop([tensor for id in ids if (tensor := pop(id, None))])

    def submit(self, job: Job, consuming: Sequence[int] = ()) -> None:
        """Release the ids in `consuming` first, so that the job can be their last holder.

        Past the limit the job fails. If that would lose inputs or have to wait, this raises.
        """
        if len(self._jobs) >= MAX_WAITING_JOBS:
            job.error = ResourceExhausted(
                f"this session has reached its limit of {MAX_WAITING_JOBS} commands that wait "
                "for pending tensors"
            )
            if consuming or job.after is not None:
                raise job.error
        self._jobs.add(job)
        if job.after is not None:
            job.after.successor = job
        for tensor in job.inputs:
            tensor.holds += 1
            if tensor.state is PENDING:
                tensor.waiters.append(job)
                job.missing += 1
            elif tensor.state is FAILED:
                job.error = job.error or tensor.error
        self.release(consuming)
        self._runnable.append(job)
        self._runnable.run()

    def begin(
        self, outputs: Sequence[Tensor] = (), on_failure: Callable[[Error], None] | None = None
    ) -> Job:
        """A job that waits for nothing here, and so is never refused. The caller ends it."""
        job = Job([], outputs, lambda job: None, on_failure, started=True)
        self._jobs.add(job)
        return job

    def finish(
        self, job: Job, types: Sequence[TensorType] = (), buffers: Sequence[Buffer] = ()
    ) -> None:
        """A buffer may be a `Storage`."""
        if job.ended:
            return
        try:
            for tensor, type in zip(job.outputs, types, strict=True):
                check_fit(tensor.type, type)
        except Error as error:
            self.abort(job, error)
            return
        for tensor, type, buffer in zip(job.outputs, types, buffers, strict=True):
            if tensor.state is PENDING:  # else nobody wants it any more
                self._attach(tensor, type, buffer)
        self._end(job)

    def abort(self, job: Job, error: Error) -> None:
        if job.ended:
            return
        for tensor, buffer in job.fallbacks:
            if tensor.state is PENDING:
                self._attach(tensor, tensor.type, buffer)
        for tensor in job.outputs:
            if tensor.state is PENDING:
                self._fail(tensor, error)
        if job.on_failure:
            job.on_failure(error)
        self._end(job)

    def clear(self) -> None:
        """Release everything. Jobs that are still running may `finish`, to no effect."""
        self._promised.clear()
        for job in self._jobs:
            job.ended = True
            self._drop(job.inputs)
        self._jobs.clear()
        self._drop(self._tensors.values())
        self._tensors.clear()
        self.trifles.clear()

    def _add(self, ids: Sequence[int], tensors: Iterable[Tensor]) -> None:
        known = self._tensors
        if not known.keys().isdisjoint(ids):
            taken = next(id for id in ids if id in known)
            raise InvalidArgument(f"id {taken} is already in use")
        if len(known) + len(ids) >= MAX_TENSORS:
            self.may_be_full = True
            if len(known) + len(ids) > MAX_IDS:
                raise ResourceExhausted(
                    f"this session went on to {MAX_IDS} tensors, past its limit of {MAX_TENSORS}; "
                    "failed and empty ones count until they are freed"
                )
        known.update(zip(ids, tensors, strict=True))

    def _attach(self, tensor: Tensor, type: TensorType, buffer: Buffer) -> None:
        tensor.become(READY, buffer)
        tensor.type = type
        if buffer.__class__ is Storage:
            tensor.keep_in(buffer)
            self._hold_storage(buffer)
        else:
            self._own_bytes[type.pool] += type.nbytes
        for job in tensor.waiters:
            job.missing -= 1
        self._runnable.extend(tensor.waiters)
        del tensor.waiters

    def _fail(self, tensor: Tensor, error: Error) -> None:
        tensor.become(FAILED)
        tensor.error = as_failure(error)
        for job in tensor.waiters:
            job.error = job.error or error
        self._runnable.extend(tensor.waiters)
        del tensor.waiters

    def _drop(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            tensor.holds -= 1
            if not tensor.holds:
                if tensor.storage is not None:
                    self._drop_storage(tensor.storage)
                    tensor.storage = None
                elif tensor.state is READY:
                    type = tensor.type
                    self._own_bytes[type.pool] -= type.nbytes
                    if type.nbytes <= _TRIFLE_BYTES:
                        self.trifles.append(tensor.buffer)
                    elif type.nbytes >= _BULKY_BYTES:
                        last = [tensor.buffer]
                        tensor.become(RELEASED)
                        self._free_bulky(last)
                        continue
                tensor.become(RELEASED)

    def _end(self, job: Job) -> None:
        job.ended = True
        self._jobs.remove(job)
        self._drop(job.inputs)
        job.inputs, job.outputs = [], ()
        job.after = None
        if job.successor is not None:
            self._runnable.append(job.successor)
        self._runnable.run()

    def _consider(self, job: Job) -> None:
        if job.started or job.ended or (job.after is not None and not job.after.ended):
            return
        if job.error is not None:
            self.abort(job, job.error)
        elif not job.missing:
            job.started = True
            try:
                job.start(job)
            except Error as error:
                self.abort(job, error)


def as_failure(error: Error) -> Error:
    """Make an error fit to keep, and to tell from others with its message."""
    error.serial = error.serial or next(_serials)
    error.__context__ = None  # a traceback would keep the frames' buffers alive
    return error.with_traceback(None)


def check_fit(declared: TensorType, actual: TensorType) -> None:
    if declared is actual or declared.spec is None or actual.spec is None:
        return
    if not declared.spec.admits(actual.spec):
        raise InvalidArgument(
            f"the tensor was declared as {declared.spec}, but its value is {actual.spec}"
        )
