"""Hands each of the op API's commands to its handler, and answers the small requests."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from outboard_proto import shapes
from outboard_proto.errors import Error, NotFound, Unimplemented
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.ops_pb2 import Describe, ListVariables, OpenVariable, OpReply, StoredVariable
from outboard_proto.v1.outboard_pb2 import Command
from outboard_server.access.rights import Permission
from outboard_server.eager import signatures
from outboard_server.eager.loading import CheckpointCommands
from outboard_server.eager.objects import Objects, check_name
from outboard_server.eager.requests import Requests
from outboard_server.eager.routines import Routine
from outboard_server.eager.runs import Runs
from outboard_server.eager.traces import TraceCommands
from outboard_server.eager.variables import Handle, Key, Place, Value
from outboard_server.publications.commands import PublicationCommands, Snapshot
from outboard_server.tensors import PENDING, Tensor

if TYPE_CHECKING:
    from outboard_server.session import Handler, Session


class OpCommands:
    """One for each session, used under its lock."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._objects = objects = Objects()
        self._requests = requests = Requests(session, objects)
        self._runs = runs = Runs(session, objects)
        self._traces = traces = TraceCommands(session, objects, requests)
        checkpoints = CheckpointCommands(runs, objects, requests)
        publications = PublicationCommands(runs, objects, requests, checkpoints)
        self.handlers: dict[str | None, Handler] = {"op": self._take}
        # These report their own failures.
        self._commands: dict[str | None, Callable[[int, Any], None]] = {
            "open_variable": self._open_variable,
            "read_checkpoint": checkpoints.read,
            "read_published": publications.read,
            "begin_trace": lambda id, _: traces.begin(id),
            "trace_step": traces.step,
        }
        # What these raise is their reply.
        self._questions: dict[str | None, Callable[[int, Any], None]] = {
            "describe": self._describe,
            "sync": lambda id, _: runs.effects.after_earlier(lambda: self._report_failures(id)),
            "list_ops": lambda id, _: requests.answer(id, signatures.listing()),
            "list_variables": self._list_variables,
            "find_connected": traces.find_connected,
            "show_function": traces.show,
            "open_checkpoint": checkpoints.open,
            "publish": publications.publish,
            "open_publication": publications.open,
            "list_publications": publications.list_all,
            "unpublish": publications.unpublish,
            "get_progress": checkpoints.get_progress,
        }

    def _take(self, command: Command, _: memoryview) -> None:
        request = command.op
        kind = request.WhichOneof("kind")
        if kind == "run":
            self._runs.run(command.id, request.run)
        elif kind in self._commands:
            self._commands[kind](command.id, getattr(request, str(kind)))
        elif kind in self._questions:
            if kind in ("open_checkpoint", "open_publication"):
                self._objects.claim(command.id)
            try:
                self._session.background.check_room()
                self._questions[kind](command.id, getattr(request, str(kind)))
            except Error as error:
                self._requests.refuse(command.id, error)
        else:
            raise Unimplemented("this server does not know one of the op commands; upgrade it")

    def release(self, ids: Sequence[int]) -> None:
        for released in self._objects.release(ids):
            if isinstance(released, Routine):
                self._runs.forget(released)
                self._traces.forget(released)
            elif isinstance(released, Handle) and released.key.private:
                self._runs.end_private(released)
            elif isinstance(released, Snapshot):
                self._session.store.finish(released.job)

    def clear(self) -> None:
        self._runs.clear()
        self._traces.clear()
        self._objects.clear()

    def _describe(self, id: int, request: Describe) -> None:
        def answer(id: int, tensor: Tensor) -> None:
            self._requests.answer(id, OpReply(specs=[tensor.spec.to_wire()]))

        (tensor,) = self._session.store.lookup([request.tensor])
        if tensor.state is PENDING and _is_enough(tensor.type.spec, request.need):
            answer(id, tensor)
        else:
            self._session.downloads.when_ready(id, request.tensor, answer)

    def _report_failures(self, id: int) -> None:
        self._runs.failed_updates.clear()
        self._requests.answer(id, OpReply(failures=self._runs.effects.take_failures()))

    def _open_variable(self, id: int, request: OpenVariable) -> None:
        self._objects.claim(id)
        try:
            container = check_name("the name of a container", request.container)
            name = check_name("the name of a variable", request.name)
            token = self._session.token
            place = Place(check_name("a token's name", request.owner) or token.name, container)
            key = Key(place, name, None if name else object())
            if is_foreign := bool(name) and place.owner != token.name:
                self._runs.variables.container(place, token.name, only=name)
            elif name:
                token.require(Permission.VARIABLES, "use named variables")
            memory = self._runs.memory(request.device if request.HasField("device") else None)
            self._objects.add(
                id, "variable", Handle(key, TensorSpec.from_wire(request.spec), memory, is_foreign)
            )
        except Error as error:
            self._objects.add_failed(id, error)
        else:
            if key.private:
                self._runs.private.add(key)

    def _list_variables(self, id: int, request: ListVariables) -> None:
        container = request.container if request.HasField("container") else None
        name = request.name if request.HasField("name") else None

        variables, reader = self._runs.variables, self._session.token.name
        owner = request.owner or reader

        def describe() -> OpReply:
            reply = OpReply()
            places = variables.places(reader) if container is None else [Place(owner, container)]
            for place in (each for each in places if each.owner == owner):
                with contextlib.suppress(NotFound):
                    values = variables.container(place, reader, only=name).values
                    reply.variables.extend(_describe(place, *item) for item in values.items())
            return reply

        def answer() -> None:
            self._requests.answer_later(id, describe)

        if container is None or name is None:
            self._runs.effects.after_earlier(answer)
        else:
            self._runs.turns.after(Key(Place(owner, container), name), answer)


def _describe(place: Place, name: str, value: Value) -> StoredVariable:
    type = value.storage.type
    assert type.memory is not None
    return StoredVariable(
        container=place.container,
        name=name,
        declared=value.declared.to_wire(),
        value=type.wire_spec,
        device=type.memory.device_id,
    )


def _is_enough(spec: TensorSpec | None, need: int) -> bool:
    if spec is None or need == Describe.NEED_DTYPE:
        return spec is not None
    return spec.shape is not None if need == Describe.NEED_RANK else shapes.is_known(spec.shape)
