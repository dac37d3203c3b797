"""An Execute that waits for its inputs, calls its client, or reports its end."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from outboard_proto.errors import Error
from outboard_proto.v1.programs_pb2 import Execute
from outboard_server.commands.callbacks import without_server_frames
from outboard_server.launcher import Cost
from outboard_server.memory.space import ROOM_PATIENCE
from outboard_server.store import Job
from outboard_server.tensors import READY, Tensor
from outboard_server.xla.executables import Executable

if TYPE_CHECKING:
    from outboard_server.session import Session

_POLL_SECONDS = 0.005
_SHARE_FOR_COPIES = 1 / 4  # of what the session may hold


class Deferred:
    """It is charged to the quotas when it is made, in the order in which the client counted."""

    def __init__(
        self,
        session: Session,
        executable: Executable,
        cost: Cost,
        request: Execute,
        inputs: list[Tensor],
        donated: Sequence[int],
        kept: Sequence[int],
    ) -> None:
        self._session, self._executable, self._cost = session, executable, cost
        self._inputs, self._donated, self._kept = inputs, donated, kept
        self._completion = request.completion
        # Each device of a sharded program holds one of XLA's few threads while it calls back.
        self._lane = "sharded" if executable.is_sharded else request.lane
        self._demand = session.launcher.demand(cost, inputs, donated, kept)
        session.space.charge(self._demand)

    def submit(self, output_ids: Sequence[int], donated_ids: Sequence[int]) -> None:
        executable, store = self._executable, self._session.store
        outputs = store.declare(output_ids, executable.output_types)
        self._job = job = Job(self._inputs, outputs, self._start, self._fail)
        del self._inputs
        # A token only orders effects. Were it to fail, so would every later ordered effect.
        job.fallbacks = [(outputs[position], token) for position, token in executable.spare_tokens]
        if executable.callbacks:
            lanes = self._session.programs.last_in_lane
            job.after, lanes[self._lane] = lanes.get(self._lane), job
        store.submit(job, consuming=donated_ids)

    def _start(self, job: Job) -> None:
        if self._executable.callbacks:
            self._session.later(self._run)
        else:
            self._session.programs.beside_callbacks(self._run_or_wait)

    def _run_or_wait(self) -> None:
        if self._must_wait_for_readers():
            self._session.later(self._run)  # it must not hold up what the callbacks dispatch
        else:
            self._run()

    def _still_read(self) -> list[Tensor]:
        """The donated inputs that go to XLA as copies, which nobody has been charged for."""
        donated = map(self._job.inputs.__getitem__, self._donated)
        return [each for each in donated if each.holds > 1 and not each.is_shared]

    def _must_wait_for_readers(self) -> bool:
        """Else a loop that runs ahead of its callbacks would leave a copy behind at each step."""
        programs, space = self._session.programs, self._session.space
        if not (programs.last_in_lane and (still_read := self._still_read())):
            return False
        earlier = programs.left_behind
        earlier[:] = [(tensor, size) for tensor, size in earlier if tensor.state is READY]
        copies = space.demand("", *(each.type for each in still_read))
        most = space.limit(still_read[0].type.pool) * _SHARE_FOR_COPIES
        is_too_much = bool(earlier) and sum(size for _, size in earlier) + copies.peak > most
        return is_too_much or not space.fits(copies)

    def _run(self) -> None:
        session, executable, job = self._session, self._executable, self._job
        callback = None
        if executable.callbacks:
            callback = functools.partial(
                session.programs.callbacks.call_host,
                self._completion,
                functools.partial(self._blocks_others, self._launches_by_others()),
            )
        try:
            # In the end it goes on, since a callback may be waiting for its outputs.
            deadline = time.monotonic() + ROOM_PATIENCE
            while self._must_wait_for_readers() and time.monotonic() < deadline:
                with session.unlocked():
                    time.sleep(_POLL_SECONDS)
            if session.programs.last_in_lane and (still_read := self._still_read()):
                largest = max(still_read, key=lambda each: each.type.nbytes)
                size = sum(each.type.nbytes for each in still_read)
                session.programs.left_behind.append((largest, size))
            outputs = session.launcher.launch_in_turn(
                executable,
                self._cost,
                job.inputs,
                self._donated,
                self._kept,
                charged=self._demand,
                callback=callback,
                on_end=self._report if self._completion else None,
            )
        except Error as error:
            session.store.abort(job, without_server_frames(error))
            return
        self._end()
        if callback is not None:
            self._report(None)
        session.store.finish(job, executable.output_types, outputs)

    def _fail(self, error: Error) -> None:
        self._end()
        self._report(error)

    def _end(self) -> None:
        self._session.space.discharge(self._demand)
        lanes = self._session.programs.last_in_lane
        if lanes.get(self._lane) is self._job:
            del lanes[self._lane]

    def _report(self, error: Error | None) -> None:
        if self._completion:
            self._session.replies.post_outcome(self._completion, error)

    def _launches_by_others(self) -> int:
        return self._session.host.sharded_launches - self._session.launcher.sharded_executions

    def _blocks_others(self, launches_before: int) -> bool:
        """Whether another session has since launched a program that must wait for this one."""
        return self._executable.is_sharded and self._launches_by_others() > launches_before
