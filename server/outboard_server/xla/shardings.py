"""XLA's shardings, in a form that every client's jaxlib reads alike."""

from __future__ import annotations

from typing import Any

from outboard_server.xla import private


def read_sharding(data: bytes) -> Any:
    proto = private.OpSharding()
    proto.ParseFromString(data)
    return private.HloSharding.from_proto(proto)


def write_sharding(sharding: Any) -> bytes:
    # From 0.11 on a sharding may name mesh axes, which early 0.10 would read as replicated.
    if to_tiles := getattr(private.HloSharding, "v3_to_v2_sharding", None):
        sharding = to_tiles(sharding)
    return bytes(sharding.to_proto().SerializeToString())


def as_tiles(data: bytes) -> bytes:
    return write_sharding(read_sharding(data))
