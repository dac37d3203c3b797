"""Checkpoints on the server's disk, which it reads straight onto its devices."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

from outboard.eager.remote_session import Resource
from outboard.eager.shape_cache import AbstractValue, aval_of
from outboard.eager.tensors import RemoteTensor
from outboard.progress import Bar
from outboard.wire.naming import check_text
from outboard.wire.receivers import Receiver
from outboard_proto.errors import Error
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.ops_pb2 import GetProgress, OpenCheckpoint, ReadCheckpoint
from outboard_proto.v1.outboard_pb2 import Command, Reply
from outboard_proto.v1.transfers_pb2 import Wait

if TYPE_CHECKING:
    from outboard.eager.session import Session

_MAX_PATH_LENGTH = 4096
POLL_SECONDS = 0.25
"""A load that ends sooner shows no progress."""

Progress = Callable[[int, int], None]
"""Gets the bytes read so far, and the total."""


class Checkpoint:
    def __init__(self, session: Session, path: str) -> None:
        self.path = path
        self._session = session
        self._resource = Resource(session._remote)
        reply = session._remote.ask(
            self._resource.id,
            open_checkpoint=OpenCheckpoint(path=check_text(path, _MAX_PATH_LENGTH)),
        )
        specs = dict(zip(reply.names, map(TensorSpec.from_wire, reply.specs), strict=True))
        self.specs: Mapping[str, TensorSpec] = MappingProxyType(specs)

    def __repr__(self) -> str:
        return f"<outboard.Checkpoint {self.path!r} with {len(self.specs)} tensors>"

    def read(self, name: str, device: int | None = None) -> RemoteTensor:
        """Returns at once. Damaged data fails the tensor."""
        session, spec = self._session, self.specs.get(name)
        device = session._device_id(device)
        session._remote.spend_on_array(device, spec.nbytes if spec else 0)
        aval = aval_of(spec) if spec else AbstractValue(is_exact=False)
        tensor = RemoteTensor(session, session._stream.new_ids(), device, aval)
        request = ReadCheckpoint(
            checkpoint=self._resource.id, name=check_text(name, _MAX_PATH_LENGTH), device=device
        )
        session._remote.tell(tensor._id, read_checkpoint=request)
        if spec is None:
            tensor.wait()  # for the server's reason, and the names that it suggests
        return tensor

    def read_all(
        self,
        names: Iterable[str] | None = None,
        device: int | None = None,
        progress: Progress | bool = True,
    ) -> dict[str, RemoteTensor]:
        """Read these tensors or all, and wait for them. On a terminal, a long load shows a bar."""
        stream, wanted = self._session._stream, list(self.specs if names is None else names)
        before = self._bytes_read()
        tensors = {name: self.read(name, device) for name in dict.fromkeys(wanted)}
        total = sum(self.specs[name].nbytes for name in tensors)
        outcome = _Outcome(len(tensors))
        for tensor in tensors.values():
            stream.send(
                Command(id=stream.new_ids(), wait=Wait(tensor=tensor._id)), receiver=outcome
            )
        bar = Bar(f"Reading {self.path!r}")
        show = bar.show if progress is True else progress
        try:
            while not outcome.is_known.wait(POLL_SECONDS):
                if show:
                    show(min(self._bytes_read() - before, total), total)
        finally:
            bar.close()
        if outcome.error is not None:
            tensors.clear()  # which stops the other reads
            raise outcome.error.anew()
        if callable(progress):
            progress(total, total)
        return tensors

    def _bytes_read(self) -> int:
        return self._session._remote.ask(
            get_progress=GetProgress(checkpoint=self._resource.id)
        ).bytes_read


class _Outcome(Receiver):
    """Of many requests: known when all are done or one has failed."""

    def __init__(self, count: int) -> None:
        self.error: Error | None = None
        self.is_known = threading.Event()
        self._remaining = count
        if not count:
            self.is_known.set()

    def finish(self, reply: Reply) -> None:
        self._remaining -= 1
        if not self._remaining:
            self.is_known.set()

    def fail(self, error: Error) -> None:
        self.error = self.error or error
        self.is_known.set()
