"""Checkpoints under --data-dir: reading their tensors, and one copy of those that are attached."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outboard_proto.errors import Cancelled, Error, FailedPrecondition, InvalidArgument
from outboard_proto.framing import Array
from outboard_proto.v1.ops_pb2 import OpReply
from outboard_proto.v1.outboard_pb2 import Command
from outboard_server.access.rights import Permission, Token
from outboard_server.checkpoints import Checkpoint, open_checkpoint
from outboard_server.session.actions import Invoke
from outboard_server.session.queries import Query, answer, answering
from outboard_server.session.state import SessionState
from outboard_server.session.table import ResourceKind
from outboard_server.session.tasks import Handler
from outboard_server.session.uploads import Upload
from outboard_server.tensors import Tensor, tensor_type
from outboard_server.variables.archive import InCheckpoint
from outboard_server.worker.interface import Worker, memory_for

MAX_PATH_LENGTH = 4096
CHECKPOINT = ResourceKind("checkpoint", 256, " at a time")


class Library:
    """An attached array stays for as long as some session or variable holds it."""

    def __init__(self, data_dir: Path | None, worker: Worker) -> None:
        self._data_dir, self._worker = data_dir, worker
        self._attached = weakref.WeakValueDictionary[Hashable, Tensor]()

    def is_open_to(self, token: Token) -> bool:
        return Permission.CHECKPOINTS in token.permissions and self._data_dir is not None

    def open(self, token: Token, path: str) -> Checkpoint:
        """Blocks on the disk."""
        if self._data_dir is None:
            raise FailedPrecondition("this server reads no checkpoints; start it with --data-dir")
        token.require(Permission.CHECKPOINTS, "read checkpoints")
        if len(path) > MAX_PATH_LENGTH:
            raise InvalidArgument(f"a path has at most {MAX_PATH_LENGTH} characters")
        return open_checkpoint(self._data_dir, path)

    def tensors(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """Under the runtime's lock. Those that nobody holds have yet to be loaded."""
        found = {}
        for name, spec in checkpoint.specs.items():
            tensor = self._attached.get(key := checkpoint.identity(name))
            if tensor is None or not tensor.holds:
                contents = InCheckpoint(checkpoint, name, spec, self._worker)
                tensor = Tensor.stored(tensor_type(spec, self._worker.memories[0]), contents)
            found[name] = self._attached[key] = tensor
        return found


@dataclass(eq=False)
class Opened:
    checkpoint: Checkpoint
    bytes_read: int = 0


@dataclass(eq=False, kw_only=True)
class Reading(Upload):
    opened: Opened
    keys = ("checkpoints",)  # in order, so that the host holds one tensor at a time


class CheckpointCommands(Handler):
    def __init__(self, state: SessionState, library: Library, worker: Worker) -> None:
        self._graph = graph = state.graph
        self._uploads, self._library, self._worker = state.uploads, library, worker
        graph.handlers[Reading] = self
        state.op_commands |= {
            "open_checkpoint": answering(graph, self._open, makes_id=True),
            "get_progress": answering(graph, self._get_progress),
            "read_checkpoint": self._read,
        }

    def _open(self, command: Command, _: memoryview) -> None:
        graph, path = self._graph, command.op.open_checkpoint.path
        query = Query(command.id, _open, (self._library, graph.caller.token, path))
        query.resource = graph.table.add(command.id, CHECKPOINT)
        graph.submit(query)

    def _get_progress(self, command: Command, _: memoryview) -> None:
        opened = self._graph.table.resource(command.op.get_progress.checkpoint, CHECKPOINT).value
        self._graph.actions.append(answer(command.id, OpReply(bytes_read=opened.bytes_read)))

    def _read(self, command: Command, _: memoryview) -> None:
        graph, request = self._graph, command.op.read_checkpoint
        try:
            graph.table.check_room()
            opened = graph.table.resource(request.checkpoint, CHECKPOINT).value
            spec = opened.checkpoint.spec(request.name)
            type = tensor_type(spec, memory_for(self._worker, request))
        except Error as error:
            graph.table.declare_failed(command.id, 1, error)
            return
        task = Reading(type, opened=opened, name=request.name)
        task.demand = graph.ledger.demand(f"{request.name!r:.200} of the checkpoint", type)
        task.outputs = graph.table.declare(command.id, [type])
        graph.submit(task)

    def start(self, task: Reading) -> None:
        task.started = self._graph.clock()
        self._graph.work(task, Invoke(_read, (task, task.outputs[0], self._worker)))

    def admitted(self, task: Reading) -> None:
        self._uploads.admitted(task)

    def done(self, task: Reading, outcome: Any) -> None:
        if task.is_staged:
            self._uploads.done(task, outcome)
        else:
            task.data = outcome
            self._uploads.start(task)

    def ended(self, task: Reading, error: Error | None) -> None:
        self._uploads.ended(task, error)


def _open(library: Library, token: Token, path: str) -> tuple[OpReply, Opened]:
    specs = (checkpoint := library.open(token, path)).specs
    return OpReply(names=specs, specs=[each.to_wire() for each in specs.values()]), Opened(
        checkpoint
    )


def _read(task: Reading, output: Any, worker: Worker) -> Array:
    def progress(size: int) -> None:
        task.opened.bytes_read += size
        if output.id is None and not output.waiters:
            raise Cancelled("nobody wants the tensor any more")

    progress(0)
    array = worker.allocate(task.opened.checkpoint.spec(task.name))
    task.opened.checkpoint.read_into(task.name, array, progress)
    return array
