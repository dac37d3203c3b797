"""The HTTP proxy that the environment names for a server, and asking it for a tunnel."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import ipaddress
import os
import re
import socket
from urllib.parse import unquote_to_bytes, urlsplit

from outboard import settings
from outboard_proto import addresses
from outboard_proto.addresses import Address
from outboard_proto.errors import InvalidArgument

# Of each kind, the first that is set counts. `http_proxy` is for plain HTTP, as in curl.
PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "HTTPS_PROXY")
BYPASS_VARIABLES = ("no_grpc_proxy", "no_proxy", "NO_PROXY")

_MAX_ANSWER_BYTES = 16 << 10
_STATUS = re.compile(rb"HTTP/1\.[01] ([0-9]{3})")
_MEANINGS = {
    403: "it does not allow this host or port",
    407: "it wants a user and a password in its URL, or other ones",
    **dict.fromkeys((502, 503, 504), "it cannot reach the server"),
}


@dataclasses.dataclass(frozen=True)
class HttpProxy:
    place: Address
    variable: str
    header: str = dataclasses.field(repr=False)
    """The line that carries its credentials, or empty."""

    def __str__(self) -> str:
        return f"the proxy {self.place} in {self.variable}"

    def open_tunnel(self, connection: socket.socket, server: Address) -> None:
        """Raises OSError."""
        lines = filter(None, (f"CONNECT {server} HTTP/1.1", f"Host: {server}", self.header))
        connection.sendall("\r\n".join([*lines, "", ""]).encode())
        answer = b""
        # A byte at a time, since the server's own first bytes may follow at once.
        while not answer.endswith((b"\n\r\n", b"\n\n")) and len(answer) < _MAX_ANSWER_BYTES:
            if not (byte := connection.recv(1)):
                break
            answer += byte
        if not (match := _STATUS.match(answer)):
            raise TunnelRefused("it did not answer as an HTTP proxy does")
        if (status := int(match[1])) // 100 != 2:
            meaning = _MEANINGS.get(status, "it refuses")
            raise TunnelRefused(f"{meaning} (HTTP {status})")


class TunnelRefused(ConnectionRefusedError):
    pass


def proxy_for(server: Address) -> HttpProxy | None:
    """None for a server on this machine, or in `no_proxy`."""
    variable = _first_set(PROXY_VARIABLES)
    if not (url := settings.read(variable)) or _is_here(server):
        return None
    entries = settings.read(_first_set(BYPASS_VARIABLES)).lower().replace(",", " ").split()
    return None if any(_covers(each, server) for each in entries) else _parse(url, variable)


def _first_set(variables: tuple[str, ...]) -> str:
    return next(filter(os.environ.__contains__, variables), variables[0])


def _is_here(server: Address) -> bool:
    return bool(server.shortcut) or server.is_local or server.is_wildcard


def _covers(entry: str, server: Address) -> bool:
    """An entry is `*`, a network, or a host with its subdomains and perhaps a port."""
    with contextlib.suppress(ValueError):
        network = ipaddress.ip_network(entry.strip("[]"), strict=False)
        return ipaddress.ip_address(server.host) in network
    if entry in ("*", str(server.place)):
        return True
    domain = entry.removesuffix(f":{server.port}").removeprefix("*").strip(".")
    return f".{server.host.rstrip('.')}".endswith(f".{domain}")


def _parse(url: str, variable: str) -> HttpProxy:
    """Errors never repeat the text: it may hold a password."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        place = addresses.parse_place(str(Address(parts.hostname or "", parts.port or 80)))
        # An unescaped / in a password ends the host early, and leaves part of it in its place.
        is_usable = parts.scheme == "http" and "@" not in parts.path + parts.query + parts.fragment
    except (ValueError, InvalidArgument):
        is_usable = False
    if not is_usable:
        raise InvalidArgument(
            f"{variable} must be http://[USER:PASSWORD@]HOST:PORT, with any special characters "
            "escaped as in %40; gRPC can use no other kind of proxy. To do without one, add the "
            "server's host to no_proxy"
        )
    header = ""
    if parts.username is not None:
        pair = unquote_to_bytes(os.fsencode(f"{parts.username}:{parts.password or ''}"))
        header = f"Proxy-Authorization: Basic {base64.b64encode(pair).decode()}"
    return HttpProxy(place, variable, header)
