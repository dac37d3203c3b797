"""Reading the request of a call that is no session."""

from __future__ import annotations

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from outboard_proto.errors import InvalidArgument

MAX_REQUEST_BYTES = 64 << 10

Request = TypeVar("Request", bound=Message)


def decode_small(kind: type[Request], data: bytes) -> Request:
    if len(data) > MAX_REQUEST_BYTES:
        raise InvalidArgument(
            f"the request has {len(data):,} bytes, and the limit is {MAX_REQUEST_BYTES:,}"
        )
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidArgument(f"the request is not a valid {kind.DESCRIPTOR.name}") from None
