"""Persisted containers: one safetensors file each, which is replaced whole or not at all.

Format version 1. The file's name is the SHA-256 of the JSON list of its owner and its container.
Its `__metadata__` holds text under these keys:

- `outboard_format`: 1.
- `owner`, `container`, `structure`; and `shared`, which is `true` or `false`.
- `variables`: a JSON list with each one's `name`, `tensor` (its name in the file), `dtype`,
  `shape`, `device`, `memory_kind` and `crc32c` (eight hex digits).

A dtype that safetensors lacks, or packs, is stored as flat U8 in the layout of the wire. The
safetensors library is not used, since it needs every array in host memory at once.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import logging
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import google_crc32c
import numpy as np

from outboard_proto import dtypes, framing
from outboard_proto.errors import DataLoss, Error, FailedPrecondition, ResourceExhausted
from outboard_proto.shapes import TensorSpec
from outboard_server.checkpoints import Checkpoint, safetensors
from outboard_server.checkpoints.checkpoint import Stored
from outboard_server.checkpoints.data_dir import DataDir, File
from outboard_server.eager.variables import Container, Place, Value
from outboard_server.files import sync_folder
from outboard_server.memory.pools import Pools
from outboard_server.publications.checkpoints import InCheckpoint
from outboard_server.tensors import Memory, Storage, tensor_type
from outboard_server.xla.backend import Backend

_log = logging.getLogger(__name__)

FORMAT = 1
_SUFFIX, _DRAFT = ".safetensors", ".draft"
_CODES = {name: code for code, name in safetensors.DTYPES.items() if code != "F4"}


class _OpenFile(DataDir):
    """Stays readable after the file has been replaced or deleted, for arrays not yet loaded."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor)

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[int]:
        yield self._descriptor


class Archive:
    """Its methods block on the disk."""

    def __init__(self, folder: Path, backend: Backend, pools: Pools) -> None:
        self._folder, self._backend, self._pools = folder, backend, pools
        self._unreadable: dict[Path, str] = {}

    def load(self) -> Iterator[tuple[Place, Container]]:
        """Reads only headers. An array is read when it is first used."""
        for draft in self._folder.glob(f"*{_DRAFT}"):
            with contextlib.suppress(OSError), draft.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # another server may be writing
                draft.unlink()
        for path in sorted(self._folder.glob(f"*{_SUFFIX}")):
            try:
                yield self._read(path)
            except (Error, OSError, ValueError, LookupError, TypeError, RecursionError) as error:
                reason = (
                    str(error) if isinstance(error, Error | OSError) else "its metadata is damaged"
                )
                self._unreadable[path] = reason
                _log.error("cannot load the persisted variables in %s: %s", path, reason)

    def check_readable(self, place: Place) -> None:
        if reason := self._unreadable.get(self._path(place)):
            raise DataLoss(f"{place} was persisted, but the server cannot load it: {reason}")

    @contextlib.contextmanager
    def draft(self, place: Place, container: Container) -> Iterator[Path]:
        """Write a file that takes effect only if it is passed to `install` inside the block."""
        with contextlib.ExitStack() as stack, _explaining(f"persist {place}"):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(_DRAFT, dir=self._folder)
            stack.callback(Path(name).unlink, missing_ok=True)
            with os.fdopen(descriptor, "wb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                self._write(file, place, container)
                file.flush()
                os.fsync(descriptor)
                yield Path(name)

    def install(self, place: Place, draft: Path) -> None:
        draft.replace(self._path(place))
        self._unreadable.pop(self._path(place), None)
        sync_folder(self._folder)

    def remove(self, place: Place) -> bool:
        """Says whether there was a file."""
        path = self._path(place)
        if not path.exists():
            return False
        with _explaining(f"delete the persisted {place}"):
            path.unlink(missing_ok=True)
            sync_folder(self._folder)
        self._unreadable.pop(path, None)
        return True

    def _path(self, place: Place) -> Path:
        return self._folder / (hashlib.sha256(json.dumps(place).encode()).hexdigest() + _SUFFIX)

    def _write(self, file: IO[bytes], place: Place, container: Container) -> None:
        # Wider elements first keeps each tensor aligned, for readers that map the file.
        ordered = sorted(container.values.items(), key=lambda item: -_width(item[1]))
        checksums = dict.fromkeys(container.values, 0)
        file.seek(len(_header(place, container, ordered, checksums)))
        for name, value in ordered:
            if value.storage.type.nbytes:
                for chunk in framing.chunks(self._backend.read(value.storage.contents)):
                    block = np.frombuffer(chunk, np.uint8)
                    checksums[name] = google_crc32c.extend(checksums[name], block)
                    file.write(chunk)
        file.seek(0)
        file.write(_header(place, container, ordered, checksums))

    def _read(self, path: Path) -> tuple[Place, Container]:
        file = _OpenFile(path).file(path.name)
        metadata = safetensors.read_metadata(file)
        if metadata["outboard_format"] != str(FORMAT):
            raise FailedPrecondition(
                f"it has format {metadata['outboard_format']!r:.20}, and this version of Outboard "
                f"reads {FORMAT}; upgrade the server"
            )
        place = Place(metadata["owner"], metadata["container"])
        if path != self._path(place):
            raise file.damaged("its name does not match the owner and container inside it")
        variables = json.loads(metadata["variables"])
        for text in (*place, metadata["structure"], *(each["name"] for each in variables)):
            str.encode(text)  # or it would fail each listing, and not only this load
        checkpoint = _with_checksums(file, variables)
        estate = self._pools.estate(place.owner)
        container = Container({}, metadata["structure"], metadata["shared"] == "true", True)
        for each in variables:
            spec = TensorSpec(each["shape"], each["dtype"])
            if spec.nbytes != checkpoint.spec(each["tensor"]).nbytes:
                raise file.damaged(f"its metadata gives {each['name']!r:.200} the wrong size")
            type = tensor_type(spec, self._memory(each["device"], each["memory_kind"]))
            contents = InCheckpoint(checkpoint, each["tensor"], spec, self._backend)
            container.values[each["name"]] = Value(Storage(type, contents), spec, estate)
        return place, container

    def _memory(self, device_id: int, kind: str) -> Memory:
        """The server may have other devices than when it wrote the file."""
        memories = self._backend.memories
        on_device = [each for each in memories if each.device_id == device_id] or memories
        return next((each for each in on_device if each.kind == kind), on_device[0])


def _stored_form(value: Value) -> tuple[str, list[int]]:
    spec = value.storage.type.spec
    assert spec is not None
    code = _CODES.get(dtypes.name(spec.dtype))
    return (code, list(spec.known_shape)) if code else ("U8", [spec.nbytes])


def _width(value: Value) -> int:
    return dtypes.parse(safetensors.DTYPES[_stored_form(value)[0]]).itemsize


def _header(
    place: Place, container: Container, ordered: list[tuple[str, Value]], checksums: dict[str, int]
) -> bytes:
    """Its length does not depend on the checksums."""
    tensors, variables, offset = {}, {}, 0
    for name, value in ordered:
        type = value.storage.type
        assert type.spec is not None and type.memory is not None
        tensor = f"_{name}" if name.lstrip("_") == "metadata__" else name  # the format's own key
        code, shape = _stored_form(value)
        span = [offset, offset := offset + type.nbytes]
        tensors[tensor] = {"dtype": code, "shape": shape, "data_offsets": span}
        variables[name] = {
            "name": name,
            "tensor": tensor,
            "dtype": dtypes.name(type.spec.dtype),
            "shape": type.spec.known_shape,
            "device": type.memory.device_id,
            "memory_kind": type.memory.kind,
            "crc32c": f"{checksums[name]:08x}",
        }
    metadata = {
        "outboard_format": str(FORMAT),
        "owner": place.owner,
        "container": place.container,
        "shared": json.dumps(container.is_shared),
        "structure": container.structure,
        "variables": json.dumps([variables[name] for name in container.values]),
    }
    text = json.dumps({"__metadata__": metadata, **tensors}).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > safetensors.MAX_JSON_BYTES:
        raise ResourceExhausted(f"{place} has more names than a safetensors file can list")
    return len(text).to_bytes(8, "little") + text


def _with_checksums(file: File, variables: list[dict[str, Any]]) -> Checkpoint:
    entries = safetensors.read_file(file)
    for each in variables:
        if not isinstance(entry := entries[each["tensor"]], Stored):
            raise file.damaged(f"{each['name']!r:.200} has an unknown dtype")
        piece = dataclasses.replace(entry.pieces[0], crc32c=int(each["crc32c"], 16))
        entries[each["tensor"]] = Stored(entry.spec, (piece,))
    return Checkpoint(file.path, entries)


@contextlib.contextmanager
def _explaining(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ResourceExhausted(
            f"the server cannot {action}: {error.strerror or error}. Nothing has changed"
        ) from None
