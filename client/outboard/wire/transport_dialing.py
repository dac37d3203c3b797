"""Opening a transport that a server has offered, unless that would go around a proxy."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Sequence

from outboard.wire.channel import Channel
from outboard.wire.routes import Route, open_sockets, plain_ip
from outboard_proto import addresses, transports
from outboard_proto.errors import Unavailable
from outboard_proto.transports import SharedMemoryTransport, SocketTransport, TlsTransport
from outboard_proto.v1.outboard_pb2 import LaneOffer

SECONDS = 4
"""For each step."""


def open_transport(channel: Channel, offer: LaneOffer, wanted: Sequence[str]) -> SocketTransport:
    """The first of those wanted that works. Otherwise, raises why the last does not."""
    trouble = "the server does not offer it"
    for name in wanted:
        if name in offer.tickets:
            try:
                with contextlib.ExitStack() as unless_open:
                    transport = _OPENERS[name](channel, offer, unless_open)
                    unless_open.pop_all()
                    return transport
            except (OSError, Unavailable) as error:
                trouble = str(error)
    raise Unavailable(trouble)


def direct_ends(route: Route, offer: LaneOffer) -> tuple[str, str]:
    """The client's and the server's IP address, if one connection joins the two processes.

    That is so if this process has a socket whose two ends are the ones that the server sees.
    """
    if route.proxy is not None:
        raise Unavailable(f"{route.proxy} lies on the way to the server")
    if offer.client:
        seen, hosts = addresses.parse(offer.client), set(map(plain_ip, offer.hosts))
        for _, own, peer in open_sockets():
            if (
                isinstance(own, tuple)
                and (plain_ip(own[0]), own[1]) == (plain_ip(seen.host), seen.port)
                and plain_ip(peer[0]) in hosts
                and peer[1] == offer.port == route.end.port
            ):
                return str(plain_ip(own[0])), peer[0].removeprefix("::ffff:")
    raise Unavailable("a proxy, a tunnel or address translation lies on the way to the server")


def _open_tcp(channel: Channel, offer: LaneOffer, stack: contextlib.ExitStack) -> SocketTransport:
    _, host = direct_ends(channel.route, offer)
    try:
        sock = socket.create_connection((host, offer.tcp_port), SECONDS)
    except OSError as error:
        raise Unavailable(
            f"cannot reach its port {offer.tcp_port} ({error.strerror or error}); a firewall must "
            "let through the server's --tcp-port"
        ) from None
    transports.tune(stack.enter_context(sock))
    if (trust := channel.trust) is not None:
        encrypted = trust.context().wrap_socket(sock, server_hostname=trust.name)
        sock = stack.enter_context(encrypted)
    sock.sendall(offer.tickets["tcp"])
    _check(transports.read_secret(sock), offer)
    return SocketTransport(sock) if trust is None else TlsTransport(encrypted)


def _open_local(channel: Channel, offer: LaneOffer, stack: contextlib.ExitStack) -> SocketTransport:
    # A proxy's Unix socket has no such sibling.
    name = channel.route.end.path + transports.SIBLING_SUFFIX
    if not channel.route.end.path:
        own, server = map(plain_ip, direct_ends(channel.route, offer))
        if own != server and not server.is_loopback:
            raise Unavailable("the server is on another machine, or in another network namespace")
        name = "\0" + offer.local_name
    sock = stack.enter_context(socket.socket(socket.AF_UNIX))
    sock.settimeout(SECONDS)
    try:
        sock.connect(name)
    except OSError as error:
        shown = name.replace("\0", "@")
        raise Unavailable(f"cannot reach its socket {shown} ({error.strerror or error})") from None
    sock.sendall(offer.tickets["local"])
    proof, segments, *_ = socket.recv_fds(sock, transports.SECRET_BYTES, 1)
    try:
        _check(proof if segments else b"", offer)
        return SharedMemoryTransport(sock, segments[0], is_server=False)
    finally:
        for segment in segments:
            os.close(segment)


def _check(proof: bytes, offer: LaneOffer) -> None:
    if proof != offer.proof:
        raise Unavailable("the ticket was refused, or something else answers in the server's place")


_OPENERS = {"tcp": _open_tcp, "local": _open_local}
