"""An Execute that waits for its inputs, calls its client, or reports its end."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from outboard_proto.errors import Error
from outboard_proto.v1.programs_pb2 import Execute
from outboard_server.commands.callbacks import without_server_frames
from outboard_server.launcher import Cost
from outboard_server.store import Job
from outboard_server.tensors import Tensor
from outboard_server.xla.executables import Executable

if TYPE_CHECKING:
    from outboard_server.session import Session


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
            self._session.programs.beside_callbacks(self._run)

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
