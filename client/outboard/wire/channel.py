"""The gRPC channel to a server, and what its failures mean."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import Message

from outboard_proto import errors, rpc, versions
from outboard_proto.addresses import Address

with rpc.starting_grpc():
    import grpc

    from outboard.wire.duplex import CallEnded, Duplex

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
# With this, the reading thread polls the socket itself, which takes a sixth off a round trip on
# loopback. gRPC complains of a switch that it has dropped, so newer versions go without.
_HAS_OWN_POLLING = versions.numbers(grpc.__version__) < (1, 87)
_SETTINGS = {"GRPC_EXPERIMENTS": "-event_engine_client"} if _HAS_OWN_POLLING else {}


class Channel:
    def __init__(self, address: Address) -> None:
        self.address = address
        rpc.keep_freed_chunks()
        with rpc.starting_grpc(**_SETTINGS):
            self._channel = grpc.insecure_channel(
                rpc.target(address), rpc.options(address) + _OPTIONS
            )
        self._metadata = (
            ((rpc.TOKEN_KEY, rpc.TOKEN_PREFIX + address.token),) if address.token else ()
        )

    def open_session(self) -> Duplex:
        return Duplex(self._channel, f"/{rpc.SERVICE}/Session", self._metadata)

    def call(self, name: str, request: Message, response: type[Response]) -> Response:
        method: Any = self._channel.unary_unary(f"/{rpc.SERVICE}/{name}")
        try:
            data = method(request.SerializeToString(), CONNECT_SECONDS, self._metadata)
        except grpc.RpcError as error:
            ended = CallEnded(error.code().value[0], error.details() or "")
            raise self.explain(ended, connected=False) from None
        return response.FromString(data)

    def close(self) -> None:
        self._channel.close()

    def let_go_of_sockets(self) -> None:
        """In a forked child, whose copy would keep the session open after its parent had died."""
        peer = self.address.path or self.address.port
        with Path(os.devnull).open() as nothing:
            for entry in list(Path("/dev/fd").iterdir()):
                descriptor = int(entry.name)
                with contextlib.suppress(OSError):
                    if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and _peer(descriptor) == peer:
                        os.dup2(nothing.fileno(), descriptor, inheritable=False)

    def silence(self) -> errors.Error:
        return errors.Unavailable(
            f"the Outboard server at {self.address} did not answer within {CONNECT_SECONDS} seconds"
        )

    def explain(self, error: BaseException, connected: bool) -> errors.Error:
        where = f"the Outboard server at {self.address}"
        if isinstance(error, errors.Error):
            return error
        if not isinstance(error, CallEnded):
            return errors.Internal(f"the session with {where} failed: {error!r}")
        code, cause = error.code, error.details.rpartition("last error: ")[2]
        if code == errors.Unauthenticated.code:
            return errors.Unauthenticated(
                f"{where} refused this client: {cause}. Use the address in the server's "
                "--address-file, or set OUTBOARD_TOKEN"
            )
        if connected and code in (errors.Unavailable.code, errors.Cancelled.code):
            return errors.Unavailable(f"lost {where}, and this session's arrays with it: {cause}")
        if connected:
            return errors.from_code(code, f"{where} ended this session: {cause}")
        if code == errors.DeadlineExceeded.code:
            return self.silence()
        if code == errors.Unavailable.code:
            return errors.Unavailable(
                f"cannot reach {where}: {cause}. Is `outboard serve` running?"
            )
        if code == errors.Unimplemented.code:
            return errors.Unavailable(f"the gRPC server at {self.address} is not Outboard")
        return errors.from_code(code, f"{where} refused this client: {cause}")


def _peer(descriptor: int) -> str | int | None:
    """The path or the loopback port that a socket is connected to."""
    with socket.socket(fileno=os.dup(descriptor)) as copy:
        peer = copy.getpeername()
    if not isinstance(peer, tuple):
        return str(peer)
    return peer[1] if Address(peer[0].removeprefix("::ffff:")).is_local else None
