"""Opening a TCP port, with nothing imported that the supervisor must do without."""

from __future__ import annotations

import socket

from outboard_proto.addresses import Address


def listen_on_tcp(host: Address, port: int) -> socket.socket:
    """Raises OSError."""
    if host.is_wildcard and socket.has_dualstack_ipv6():  # as gRPC does
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    family, *_, place = socket.getaddrinfo(host.host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(place, family=family)
