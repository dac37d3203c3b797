"""The gRPC names and settings that both ends share."""

from __future__ import annotations

from urllib.parse import quote

from outboard_proto.addresses import Address
from outboard_proto.framing import MAX_FRAME_BYTES
from outboard_proto.v1 import outboard_pb2

SERVICE: str = outboard_pb2.DESCRIPTOR.services_by_name["Outboard"].full_name
TOKEN_KEY = "authorization"
TOKEN_PREFIX = "Bearer "

CLIENT_PING_MS = 3000

OPTIONS: list[tuple[str, int]] = [
    ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
    # An idle session sends no data, and must still learn that its peer has gone.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_channelz", 0),
]


def target(address: Address) -> str:
    """The address in gRPC's notation."""
    return f"unix:{quote(address.path)}" if address.path else str(address)
