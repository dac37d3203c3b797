"""Checks that a program's meshes and collectives name the devices that it will run on.

XLA aborts the process on a wrong one as it compiles, or leaves devices waiting for each other.
"""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from outboard_proto.errors import InvalidArgument

# With a channel these name partitions. The others name replicas, or else every device.
_BY_PARTITION = ("all_to_all", "collective_permute", "collective_broadcast")
NAMES = frozenset({"all_reduce", "all_gather", "reduce_scatter", *_BY_PARTITION})

_CHANNEL = re.compile(r"handle = (-?\d+)")
_AXIS_LENGTH = re.compile(r'"=(\d+)')


def check_module(module: Any, replicas: int, partitions: int) -> None:
    attributes = module.operation.attributes
    names = [name for name in ("mhlo.num_replicas", "mhlo.num_partitions") if name in attributes]
    wanted, count = math.prod(attributes[name].value for name in names), replicas * partitions
    if wanted not in (1, count):
        raise InvalidArgument(f"the program is for {wanted} devices, but was given {count}")


def check_mesh(operation: Any, partitions: int) -> None:
    mesh = str(operation.attributes["mesh"])
    size = math.prod(map(int, _AXIS_LENGTH.findall(mesh)))
    if partitions > 1 and size not in (1, partitions):
        raise InvalidArgument(
            f"the program has a mesh of {size} devices, but was given {partitions}"
        )


def check_collective(name: str, operation: Any, replicas: int, partitions: int) -> None:
    attributes = operation.attributes
    has_channel = "channel_handle" in attributes and channel(operation) > 0
    if has_channel and name in _BY_PARTITION:
        count = partitions
    elif "use_global_device_ids" in attributes:
        count = replicas * partitions
    else:
        count = replicas
    groups = attributes["source_target_pairs" if name == "collective_permute" else "replica_groups"]
    if not isinstance(groups, ir.DenseIntElementsAttr) or not len(groups):
        return  # named by mesh axes, or all of them
    if len(groups) > 2 * count * count:
        raise InvalidArgument(f"{name} names {len(groups)} devices, but runs on {count}")
    ids = sorted(id for id in np.array(groups).flat if id != -1)  # which pads unequal groups
    if name in ("collective_permute", "collective_broadcast"):
        is_valid, rule = all(0 <= id < count for id in ids), "only"
    else:
        is_valid, rule = ids == list(range(count)), "exactly once each of"
    if not is_valid:
        raise InvalidArgument(
            f"{name} has the groups {np.array(groups).tolist()}, "
            f"but must name {rule} the ids from 0 to {count - 1}"
        )


def channel(operation: Any) -> int:
    """Read from the text, which is alike in StableHLO and MHLO."""
    match = _CHANNEL.search(str(operation.attributes["channel_handle"]))
    return int(match[1]) if match else 0
