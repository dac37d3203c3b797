"""Commands that bring data in or make tensors without computing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from outboard_proto import errors, framing
from outboard_proto.errors import Error, InvalidArgument, ResourceExhausted
from outboard_proto.framing import Array
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.outboard_pb2 import Command
from outboard_server.store import Job, check_fit
from outboard_server.tensors import UNKNOWN, TensorType, tensor_type

if TYPE_CHECKING:
    from outboard_server.session import Handler, Session

MAX_OPEN_TRANSFERS = 1024


class UploadCommands:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._store = session.store
        self._backend = session.backend
        self._transfers = framing.Reassembly()
        self.handlers: dict[str | None, Handler] = {
            "chunk": self._chunk,
            "upload": self._upload,
            "declare": self._declare,
            "attach": self._attach,
            "fail": self._fail,
            "copy": self._copy,
        }

    def receive(
        self, command: Command, data: memoryview, spec: TensorSpec, then: Callable[[Array], None]
    ) -> None:
        """Gather a command's data, chunks included, into an array. `then` must not raise."""
        size = command.data_size + command.more_size
        if size != spec.nbytes:
            raise InvalidArgument(f"{spec} takes {spec.nbytes} bytes, but {size} were sent")
        if len(self._transfers) >= MAX_OPEN_TRANSFERS:
            raise ResourceExhausted(f"more than {MAX_OPEN_TRANSFERS} uploads are unfinished")
        array = self._backend.allocate(spec)
        self._transfers.begin(command.id, framing.bytes_of(array), data, lambda: then(array))

    def release(self, ids: Sequence[int]) -> None:
        if self._transfers:
            for id in ids:
                self._transfers.drop(id)

    def clear(self) -> None:
        self._transfers.clear()

    def _chunk(self, command: Command, data: memoryview) -> None:
        self._transfers.add(command.id, data)

    def _upload(self, command: Command, data: memoryview) -> None:
        id, request = command.id, command.upload

        def attach(type: TensorType, array: Array) -> None:
            try:
                self._store.attach(id, type, self._backend.put(array, type))
            except Error as error:
                self._store.fail(id, error)

        self._store.promise(id, UNKNOWN)
        try:
            spec = TensorSpec.from_wire(request.spec)
            type = tensor_type(spec, self._backend.memory(request.memory))
            self._store.promised(id).type = type
            self.receive(command, data, spec, functools.partial(attach, type))
        except Error as error:
            self._store.fail(id, error)

    def _declare(self, command: Command, _: memoryview) -> None:
        request = command.declare
        try:
            type = tensor_type(
                TensorSpec.from_wire(request.spec), self._backend.memory(request.memory)
            )
        except Error as error:
            self._store.declare_failed([command.id], error)
        else:
            self._store.promise(command.id, type)

    def _attach(self, command: Command, data: memoryview) -> None:
        id, target, replies = command.id, command.attach.tensor, self._session.replies

        def attach(type: TensorType, array: Array) -> None:
            try:
                self._store.attach(target, type, self._backend.put(array, type))
            except Error as error:
                replies.post_outcome(id, error)
            else:
                replies.post_outcome(id)

        try:
            spec = TensorSpec.from_wire(command.attach.spec)
            declared = self._store.promised(target)
            type = tensor_type(spec, declared.memory)
            check_fit(declared.type, type)
            self.receive(command, data, spec, functools.partial(attach, type))
        except Error as error:
            replies.post_outcome(id, error)

    def _fail(self, command: Command, _: memoryview) -> None:
        error = errors.from_wire(command.fail.failure)
        self._transfers.drop(command.id)
        if command.id in self._store:
            self._store.fail(command.id, error)
        else:
            self._store.declare_failed([command.id], error)

    def _copy(self, command: Command, _: memoryview) -> None:
        def start(job: Job) -> None:
            (source,) = job.inputs
            type = tensor_type(source.spec, memory)
            self._store.finish(job, [type], [self._backend.copy(source.buffer, memory)])

        try:
            memory = self._backend.memory(command.copy.memory)
            inputs = self._store.lookup([command.copy.tensor])
        except Error as error:
            self._store.declare_failed([command.id], error)
        else:
            outputs = self._store.declare([command.id], [tensor_type(inputs[0].type.spec, memory)])
            self._store.submit(Job(inputs, outputs, start))
