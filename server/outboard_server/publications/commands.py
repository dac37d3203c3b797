"""The commands that publish, attach, list and delete whole containers."""

from __future__ import annotations

import contextlib
import difflib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from outboard_proto import dtypes
from outboard_proto.errors import Error, InvalidArgument, NotFound, PermissionDenied
from outboard_proto.v1.ops_pb2 import OpReply
from outboard_proto.v1.publications_pb2 import (
    ListPublications,
    OpenPublication,
    Publication,
    Publish,
    ReadPublished,
    Unpublish,
)
from outboard_server.access.rights import Permission, Token
from outboard_server.checkpoints import Checkpoint
from outboard_server.eager.execution import as_error
from outboard_server.eager.objects import Objects, check_name
from outboard_server.eager.requests import Requests
from outboard_server.eager.variables import Container, Key, Place, Value
from outboard_server.store import Job
from outboard_server.tensors import Storage, Swapped, Tensor

if TYPE_CHECKING:
    from outboard_server.eager.loading import CheckpointCommands
    from outboard_server.eager.runs import Runs

_LANE = "publications"  # one session's take effect in order


@dataclass(eq=False)
class Snapshot:
    """Its job holds the storages, so that they stay counted until the client has read them."""

    storages: list[Storage]
    job: Job


class PublicationCommands:
    def __init__(
        self, runs: Runs, objects: Objects, requests: Requests, checkpoints: CheckpointCommands
    ) -> None:
        self._session = session = runs.session
        self._objects, self._requests, self._checkpoints = objects, requests, checkpoints
        self._after_updates = runs.effects.after_earlier
        self._variables = runs.variables
        self._shelf = session.host.ops.shelf

    @property
    def _token(self) -> Token:
        return self._session.token  # an edit replaces it

    def publish(self, id: int, request: Publish) -> None:
        session, token = self._session, self._token
        token.require(Permission.VARIABLES, "publish")
        if request.share:
            token.require(Permission.SHARE, "share what it publishes")
        if request.persist:
            token.require(Permission.PERSIST, "persist what it publishes")
        published_as = check_name("a published name", request.container)
        names = [check_name("the name of a variable", name) for name in request.names]
        if not len(names) == len(set(filter(None, names))) == len(request.tensors):
            raise InvalidArgument("each published tensor needs a name of its own")
        container = Container({}, request.structure, request.share, request.persist)

        def put(job: Job) -> OpReply:
            try:
                for value in container.values.values():  # a failed step must not replace a model
                    session.backend.wait(value.storage.contents)
                self._shelf.put(token, published_as, container)
            finally:
                with session.lock:
                    session.store.finish(job)
            return OpReply()

        def start(job: Job) -> None:
            for name, tensor in zip(names, job.inputs, strict=True):
                if tensor.spec.dtype == dtypes.TOKEN:
                    raise InvalidArgument(f"{name!r} is a token, which has no value to publish")
                storage = session.store.share(tensor)
                container.values[name] = Value(storage, tensor.spec, session.space.account)
            self._after_updates(lambda: self._later(id, functools.partial(put, job)))

        inputs = session.store.lookup(request.tensors)
        session.store.submit(Job(inputs, (), start, functools.partial(self._requests.refuse, id)))

    def open(self, id: int, request: OpenPublication) -> None:
        name, source = request.name, request.WhichOneof("source")
        owner = request.owner if source == "owner" else None
        self._objects.add(id, "snapshot")

        def take() -> OpReply:
            found = self._find(name, owner, source == "checkpoint")
            if isinstance(found, Checkpoint):
                description = Publication(name=name)
                storages = self._shelf.checkpoints.storages(found)
            else:
                description = _describe(*found)
                description.structure = found[1].structure
                storages = found[1].storages
            with self._session.lock:
                self._hold(id, name, list(storages.values()), isinstance(found, Checkpoint))
            _add_arrays(description, storages)
            return OpReply(publications=[description])

        self._after_updates(lambda: self._later(id, take, makes=True))

    def _find(
        self, name: str, owner: str | None, is_checkpoint: bool
    ) -> tuple[Place, Container] | Checkpoint:
        me = self._token.name
        if is_checkpoint:
            return self._checkpoints.load(name)
        self._shelf.refresh(name)
        places = self._variables.places(me)
        if owner is not None or Place(me, name) in places:
            place = Place(me if owner is None else owner, name)
            if place.owner == me:
                self._shelf.check_readable(self._token, name)
            return place, self._variables.container(place, me)
        self._shelf.check_readable(self._token, name)
        shared = [place for place in places if place.container == name]
        choices = [f"owner={place.owner!r}" for place in shared]
        checkpoint = None
        if self._checkpoints.is_available:
            with contextlib.suppress(*((Error,) if shared else (NotFound,))):
                checkpoint = self._checkpoints.load(name)
                choices.append("checkpoint=True")
        if len(choices) > 1:
            raise InvalidArgument(f"{name!r:.200} is ambiguous; pass {' or '.join(choices[:8])}")
        if shared:
            return shared[0], self._variables.container(shared[0], me)
        if checkpoint is None:
            near = difflib.get_close_matches(name[:200], [each.container for each in places[:500]])
            hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
            raise NotFound(
                f"nothing is published as {name!r:.200} by this token or shared by another"
                + (", and it is no checkpoint" if self._checkpoints.is_available else "")
                + hint
            )
        return checkpoint

    def _hold(self, id: int, name: str, storages: list[Storage], loads: bool) -> None:
        session = self._session
        space, store = session.space, session.store
        session.check_open()
        unpaid = [storage.type for storage in storages if storage.payer is None]
        demand = space.demand(f"attaching {name!r:.200}", *unpaid)
        with session.host.pools.lock:
            session.host.pools.ledger.check_hoard(space.account.tenant)
        space.charge(demand)
        job = store.begin()
        views = [store.hold_for(job, storage.type, storage) for storage in storages]
        space.discharge(demand)
        try:
            # Its files may change, so a checkpoint is read now and not when it is first used.
            for view in views if loads else ():
                self._load(name, view)
        except Exception as fault:
            store.finish(job)
            raise as_error("reading a checkpoint", fault) from None
        job.started = False  # it ends only when the client says so
        if not self._objects.fill(id, "snapshot", Snapshot(storages, job)):
            store.finish(job)

    def _load(self, name: str, view: Tensor) -> None:
        space = self._session.space
        if isinstance(view.contents, Swapped):
            with space.claim(space.demand(f"attaching {name!r:.200}"), [view]):
                pass

    def read(self, id: int, request: ReadPublished) -> None:
        try:
            self._session.store.check_room()
            storages = self._objects.get(request.snapshot, "snapshot", Snapshot).storages
            if request.position >= len(storages):
                raise InvalidArgument(f"the snapshot has only {len(storages)} arrays")
        except Error as error:
            self._session.store.declare_failed([id], error)
        else:
            self._session.store.adopt_shared(id, storages[request.position])

    def list_all(self, id: int, request: ListPublications) -> None:
        def describe() -> OpReply:
            reply = OpReply()
            self._shelf.refresh()
            for place in self._variables.places(None if self._token.is_owner else self._token.name):
                reader = place.owner if self._token.is_owner else self._token.name
                with contextlib.suppress(NotFound):
                    container = self._variables.container(place, reader)
                    description = _describe(place, container)
                    description.owner_is_revoked = self._shelf.owners.is_revoked(place.owner)
                    if not place.container:
                        _add_arrays(description, container.storages)
                    reply.publications.append(description)
            return reply

        self._after_updates(lambda: self._later(id, describe))

    def unpublish(self, id: int, request: Unpublish) -> None:
        place = Place(request.owner or self._token.name, request.container)
        variable = request.variable if request.HasField("variable") else None
        if place.owner != self._token.name and not self._token.is_owner:
            raise PermissionDenied("only the server's owner may delete another token's variables")

        owner_id = self._shelf.owners.ids.get(place.owner)  # the name may pass to another token

        def remove() -> OpReply:
            if variable is None and not (
                owner_id and self._shelf.remove(owner_id, place.container)
            ):
                raise NotFound(f"the token {place.owner!r} has published nothing as {place}")
            if variable is not None and not self._variables.delete(Key(place, variable)):
                raise NotFound(f"the token {place.owner!r} has no {Key(place, variable)}")
            return OpReply()

        self._after_updates(lambda: self._later(id, remove))

    def _later(self, id: int, work: Callable[[], OpReply], makes: bool = False) -> None:
        self._requests.answer_later(id, work, _LANE, makes)


def _add_arrays(description: Publication, storages: dict[str, Storage]) -> None:
    for name, storage in storages.items():
        type = storage.type
        assert type.memory is not None
        description.arrays.add(name=name, spec=type.wire_spec, memory=type.memory.index)


def _describe(place: Place, container: Container) -> Publication:
    return Publication(
        name=place.container,
        owner=place.owner,
        array_count=len(container.values),
        bytes=sum(value.storage.type.nbytes for value in container.values.values()),
        is_shared=container.is_shared,
        is_persisted=container.is_persisted,
    )
