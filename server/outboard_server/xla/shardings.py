"""XLA's shardings, in a form that every client's jaxlib reads alike."""

from __future__ import annotations

from typing import Any

from jaxlib import xla_client


def read_sharding(data: bytes) -> Any:
    proto = xla_client.OpSharding()
    proto.ParseFromString(data)
    return xla_client.HloSharding.from_proto(proto)


def write_sharding(sharding: Any) -> bytes:
    # From 0.11 on a sharding may name mesh axes, which early 0.10 would read as replicated.
    if to_tiles := getattr(xla_client.HloSharding, "v3_to_v2_sharding", None):
        sharding = to_tiles(sharding)
    return bytes(sharding.to_proto().SerializeToString())


def as_tiles(data: bytes) -> bytes:
    return write_sharding(read_sharding(data))
