"""Commands that open checkpoints and read their tensors onto devices."""

from __future__ import annotations

from dataclasses import dataclass

from outboard_proto.errors import Cancelled, Error, FailedPrecondition, InvalidArgument
from outboard_proto.v1.ops_pb2 import GetProgress, OpenCheckpoint, OpReply, ReadCheckpoint
from outboard_server.checkpoints import Checkpoint, open_checkpoint
from outboard_server.eager.execution import as_error
from outboard_server.eager.objects import Objects
from outboard_server.eager.requests import Requests
from outboard_server.eager.runs import Runs
from outboard_server.store import Job
from outboard_server.tensors import PENDING, tensor_type

MAX_PATH_LENGTH = 4096


@dataclass(eq=False)
class Opened:
    checkpoint: Checkpoint
    bytes_read: int = 0


class CheckpointCommands:
    def __init__(self, runs: Runs, objects: Objects, requests: Requests) -> None:
        self._runs = runs
        self._session = runs.session
        self._objects = objects
        self._requests = requests

    def open(self, id: int, request: OpenCheckpoint) -> None:
        data_dir, path = self._session.host.ops.data_dir, request.path
        if data_dir is None:
            raise FailedPrecondition("this server reads no checkpoints; start it with --data-dir")
        if len(path) > MAX_PATH_LENGTH:
            raise InvalidArgument(f"a path has at most {MAX_PATH_LENGTH} characters")
        self._objects.add(id, "checkpoint")

        def list_contents() -> OpReply:
            checkpoint = open_checkpoint(data_dir, path)
            with self._session.lock:
                self._objects.fill(id, "checkpoint", Opened(checkpoint))
            specs = checkpoint.specs
            return OpReply(names=specs, specs=[spec.to_wire() for spec in specs.values()])

        self._requests.answer_later(id, list_contents, "opening checkpoints", makes=True)

    def get_progress(self, id: int, request: GetProgress) -> None:
        opened = self._objects.get(request.checkpoint, "checkpoint", Opened)
        self._requests.answer(id, OpReply(bytes_read=opened.bytes_read))

    def read(self, id: int, request: ReadCheckpoint) -> None:
        session, name = self._session, request.name
        store, backend = session.store, session.backend
        try:
            opened = self._objects.get(request.checkpoint, "checkpoint", Opened)
            spec = opened.checkpoint.spec(name)
            memory = self._runs.memory(request.device if request.HasField("device") else None)
        except Error as error:
            store.declare_failed([id], error)
            return
        type = tensor_type(spec, memory)
        (tensor,) = store.declare([id], [type])

        def progress(size: int) -> None:
            opened.bytes_read += size
            if tensor.state is not PENDING:
                raise Cancelled("nobody wants the tensor any more")

        def read(job: Job) -> None:
            try:
                progress(0)
                array = backend.allocate(spec)
                opened.checkpoint.read_into(name, array, progress)
                buffer = backend.put(array, type)
                backend.wait(buffer)
            except Exception as fault:
                with session.lock:
                    store.abort(job, as_error("reading a checkpoint", fault))
            else:
                with session.lock:
                    store.finish(job, [type], [buffer])
            session.replies.flush()

        def start(job: Job) -> None:
            # In one lane, the host holds one tensor at a time.
            session.background.submit(lambda: read(job), "reading checkpoints")

        store.submit(Job((), [tensor], start))
