"""The gRPC channel to a server, and what its failures mean."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from google.protobuf.message import Message

from outboard_proto import errors, rpc
from outboard_proto.addresses import Address

rpc.prepare_process()

import grpc  # noqa: E402

CONNECT_SECONDS = 8

Response = TypeVar("Response", bound=Message)

_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),  # or sessions would share one connection's fate
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.keepalive_time_ms", rpc.CLIENT_PING_MS),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.http2.ping_timeout_ms", 8000),
]


class Channel:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._channel = grpc.insecure_channel(rpc.target(address), rpc.options(address) + _OPTIONS)
        self._metadata = (
            ((rpc.TOKEN_KEY, rpc.TOKEN_PREFIX + address.token),) if address.token else ()
        )

    def open_session(self, frames: Iterator[bytes], receive: Callable[[bytes], None]) -> Any:
        """gRPC takes `frames` on one thread of its own, and calls `receive` on another.

        Replies come only while someone iterates over the result. Taking them where gRPC would
        parse them, rather than from that iterator, saves a hand-over between threads.
        """

        def deliver(frame: bytes) -> bool:
            receive(frame)
            return True

        method: Any = self._channel.stream_stream(f"/{rpc.SERVICE}/Session", None, deliver)
        return method(frames, metadata=self._metadata)

    def call(self, name: str, request: Message, response: type[Response]) -> Response:
        method: Any = self._channel.unary_unary(f"/{rpc.SERVICE}/{name}")
        try:
            data = method(request.SerializeToString(), CONNECT_SECONDS, self._metadata)
        except grpc.RpcError as error:
            raise self.explain(error, connected=False) from None
        return response.FromString(data)

    def close(self) -> None:
        self._channel.close()

    def silence(self) -> errors.Error:
        return errors.Unavailable(
            f"the Outboard server at {self.address} did not answer within {CONNECT_SECONDS} seconds"
        )

    def explain(self, error: BaseException, connected: bool) -> errors.Error:
        where = f"the Outboard server at {self.address}"
        if isinstance(error, errors.Error):
            return error
        if not isinstance(error, grpc.RpcError):
            return errors.Internal(f"the session with {where} failed: {error!r}")
        code, cause = error.code(), (error.details() or "").rpartition("last error: ")[2]
        if code is grpc.StatusCode.UNAUTHENTICATED:
            return errors.Unauthenticated(
                f"{where} refused this client: {cause}. Use the address in the server's "
                "--address-file, or set OUTBOARD_TOKEN"
            )
        if connected and code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return errors.Unavailable(f"lost {where}, and this session's arrays with it: {cause}")
        if connected:
            return errors.from_code(code.value[0], f"{where} ended this session: {cause}")
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return self.silence()
        if code is grpc.StatusCode.UNAVAILABLE:
            return errors.Unavailable(
                f"cannot reach {where}: {cause}. Is `outboard serve` running?"
            )
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return errors.Unavailable(f"the gRPC server at {self.address} is not Outboard")
        return errors.from_code(code.value[0], f"{where} refused this client: {cause}")
