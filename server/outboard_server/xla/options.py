"""A client's compile options, checked and made fit for this server."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import DecodeError
from jaxlib import xla_client

from outboard_proto.errors import InvalidArgument, PermissionDenied, Unimplemented
from outboard_proto.formats import xla_pb2
from outboard_proto.framing import read_varint
from outboard_server.xla.backend import Backend

_NAMES_A_FILE = re.compile(r"dump|_dir(ectory)?($|_)|_file|_path|_from$|_to$|extra_(flags|options)")

# Field numbers in xla.DebugOptions that every client may set: the passes to run, the optimization
# level, LLVM's expensive passes, the CPU's instruction set, and GPU command buffers.
_PORTABLE_DEBUG_FIELDS = frozenset({30, 31, 73, 124, 258, 333})
_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5


@dataclass(frozen=True)
class Options:
    serialized: bytes  # the same bytes for the same options
    device_ids: tuple[int, ...]
    replica_count: int
    partition_count: int

    @property
    def message(self) -> xla_pb2.CompileOptions:
        return xla_pb2.CompileOptions.FromString(self.serialized)

    def for_jaxlib(self) -> object:
        return xla_client.CompileOptions.ParseFromString(self.serialized)


def read_options(data: bytes, backend: Backend, same_jaxlib: bool = False) -> Options:
    try:
        options = xla_pb2.CompileOptions.FromString(data or _defaults())
    except DecodeError:
        raise InvalidArgument("the compile options are not an xla.CompileOptionsProto") from None
    if options.compile_portable_executable:
        raise Unimplemented("portable executables are not supported: name the devices instead")
    for name, value in list(options.env_option_overrides.items()):
        if "dump" in name and not value.HasField("string_field"):
            del options.env_option_overrides[name]  # it only shapes a dump that will not happen
        elif _NAMES_A_FILE.search(name):
            raise PermissionDenied(
                f"the compile option {name!r} would read or write files on the server; "
                "its operator can set it there, in XLA_FLAGS"
            )
    options.allow_in_place_mlir_modification = False
    build = options.executable_build_options
    build.device_ordinal = -1
    build.device_memory_size = 0
    build.debug_options = _merge_debug_options(build.debug_options, same_jaxlib)
    device_ids = _assign_devices(build, backend)
    return Options(
        options.SerializeToString(deterministic=True),
        device_ids,
        build.num_replicas,
        build.num_partitions,
    )


def options_for(
    device_id: int, overrides: dict[str, str | bool | int], backend: Backend
) -> Options:
    """The options of a single-device program that the server itself has lowered."""
    options = xla_client.CompileOptions()
    options.device_assignment = xla_client.DeviceAssignment.create(np.array([[device_id]]))
    options.env_option_overrides = sorted(overrides.items())
    return read_options(options.SerializeAsString(), backend, same_jaxlib=True)


@functools.cache
def _defaults() -> bytes:
    options = xla_client.CompileOptions()
    options.executable_build_options.debug_options  # noqa: B018 (asking fills them from XLA_FLAGS)
    return bytes(options.SerializeAsString())


def _assign_devices(build: xla_pb2.BuildOptions, backend: Backend) -> tuple[int, ...]:
    """XLA aborts on an assignment that disagrees with the counts, so check it first."""
    replicas, partitions = build.num_replicas, build.num_partitions
    if min(replicas, partitions) < 1 or replicas * partitions > len(backend.devices):
        raise InvalidArgument(
            f"cannot run {replicas} replicas of {partitions} partitions "
            f"on {len(backend.devices)} devices"
        )
    assignment = build.device_assignment
    if not assignment.computation_devices:
        ids = list(backend.devices)[: replicas * partitions]
        assignment.replica_count, assignment.computation_count = replicas, partitions
        for partition in range(partitions):
            assignment.computation_devices.add(replica_device_ids=ids[partition::partitions])
    columns = [list(column.replica_device_ids) for column in assignment.computation_devices]
    counts = (assignment.replica_count, assignment.computation_count)
    if counts != (replicas, partitions) or list(map(len, columns)) != [replicas] * partitions:
        raise InvalidArgument(
            f"the device assignment {columns} is not {replicas} replicas of {partitions} partitions"
        )
    device_ids = tuple(id for row in zip(*columns, strict=True) for id in row)
    if len({backend.device(id) for id in device_ids}) < len(device_ids):
        raise InvalidArgument(f"the device assignment {columns} names a device twice")
    return device_ids


def _merge_debug_options(client: bytes, same_jaxlib: bool) -> bytes:
    """Lay the client's XLA_FLAGS over the server's.

    Numbers and switches carry over, but no text, since text can name files. Another jaxlib sends
    its own defaults as well, which need not suit this one, so only a few of its fields count.
    """
    taken = [
        (number, field)
        for number, wire_type, field in _fields(client)
        if number in _PORTABLE_DEBUG_FIELDS or (same_jaxlib and wire_type != _LENGTH_DELIMITED)
    ]
    replaced = {number for number, _ in taken}
    server = xla_pb2.CompileOptions.FromString(_defaults()).executable_build_options.debug_options
    kept = [(number, field) for number, _, field in _fields(server) if number not in replaced]
    return b"".join(field for _, field in sorted(kept + taken, key=lambda pair: pair[0]))


def _fields(message: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each field's number, wire type and whole encoding. DebugOptions changes too often to copy."""
    start = 0
    while start < len(message):
        tag, end = read_varint(message, start)
        wire_type = tag & 7
        if wire_type in (_VARINT, _LENGTH_DELIMITED):
            value, end = read_varint(message, end)
            end += value if wire_type == _LENGTH_DELIMITED else 0
        else:
            end += {_FIXED64: 8, _FIXED32: 4}.get(wire_type, len(message))
        if end > len(message):
            raise InvalidArgument("the compile options hold malformed debug options")
        yield tag >> 3, wire_type, message[start:end]
        start = end
