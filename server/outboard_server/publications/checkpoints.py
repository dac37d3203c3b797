"""Checkpoints that sessions have attached, of which the devices hold one copy for all."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable

from outboard_proto import framing
from outboard_proto.framing import Array
from outboard_proto.shapes import TensorSpec
from outboard_server.checkpoints import Checkpoint
from outboard_server.tensors import Storage, Swapped, tensor_type
from outboard_server.xla.backend import Backend


class InCheckpoint(Swapped):
    """An array that has yet to be loaded. Its file may give its bytes another dtype."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, spec: TensorSpec, backend: Backend
    ) -> None:
        self._checkpoint, self._name, self._spec, self._backend = checkpoint, name, spec, backend

    def read(self) -> Array:
        array = self._backend.allocate(self._spec)
        (stored,) = framing.unpack([self._checkpoint.spec(self._name)], framing.bytes_of(array))
        self._checkpoint.read_into(self._name, stored)
        return array


class AttachedCheckpoints:
    """Thread-safe. An array stays for as long as some session or variable holds it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._storages: weakref.WeakValueDictionary[Hashable, Storage]
        self._storages = weakref.WeakValueDictionary()

    def storages(self, checkpoint: Checkpoint) -> dict[str, Storage]:
        backend, found = self._backend, {}
        for name, spec in checkpoint.specs.items():
            type = tensor_type(spec, backend.memories[0])
            new = Storage(type, InCheckpoint(checkpoint, name, spec, backend))
            with self._lock:
                found[name] = self._storages.setdefault(checkpoint.identity(name), new)
        return found
