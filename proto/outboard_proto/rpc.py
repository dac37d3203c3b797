"""The gRPC names and settings that both ends share."""

from __future__ import annotations

import os
from urllib.parse import quote

import numpy as np

from outboard_proto.addresses import Address
from outboard_proto.framing import MAX_FRAME_BYTES
from outboard_proto.v1 import outboard_pb2

SERVICE: str = outboard_pb2.DESCRIPTOR.services_by_name["Outboard"].full_name
TOKEN_KEY = "authorization"
TOKEN_PREFIX = "Bearer "

CLIENT_PING_MS = 3000

_OPTIONS: list[tuple[str, int]] = [
    ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
    # An idle session sends no data, and must still learn that its peer has gone.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.http2.max_frame_size", (1 << 24) - 1),
]

# gRPC sizes its window by probing the link. On loopback that only lets data pile up until it has
# left the CPU's cache.
_LOOPBACK_OPTIONS = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 4 << 20)]


def options(address: Address) -> list[tuple[str, int]]:
    return _OPTIONS + _LOOPBACK_OPTIONS if address.is_local else _OPTIONS


def prepare_process() -> None:
    """Call before importing grpc, which reads its settings once."""
    # Its fork handlers stall or break a parent that has a stream open. A forked child never uses
    # its parent's channel, so it does not need them.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # glibc hands a freed chunk back to the kernel, so that the next one faults on every page,
    # until it has seen a block this large freed. This one is never touched, and costs nothing.
    np.empty(31 << 20, np.uint8)


def target(address: Address) -> str:
    """The address in gRPC's notation."""
    return f"unix:{quote(address.path)}" if address.path else str(address)
