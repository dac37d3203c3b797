"""Addresses: `outboard://[TOKEN@]HOST:PORT`, `HOST:PORT` or `unix:PATH`."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from outboard_proto.errors import InvalidArgument

_FORMS = "outboard://[TOKEN@]HOST:PORT, HOST:PORT or unix:PATH"
_PADDING = " \t\r\n\ufeff\u00a0\"'"
_TOKEN = re.compile(r"[!-~]{1,256}")
_HOST_PORT = re.compile(
    r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+(?:%[\w.-]+)?)\]|(?P<name>[\w.-]+)):(?P<port>[0-9]{1,5})/?",
    re.ASCII,
)


@dataclass(frozen=True)
class Address:
    """Where a server listens. Only `with_secret` shows the token."""

    host: str = ""
    port: int = 0
    path: str = ""
    token: str = field(default="", repr=False)

    def __str__(self) -> str:
        if self.path:
            return f"unix:{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def with_secret(self) -> str:
        """The one string that a client needs."""
        place = f"unix:{quote(self.path)}" if self.path else str(self)
        return f"outboard://{self.token}@{place}" if self.token else f"outboard://{place}"

    @property
    def place(self) -> Address:
        """Only the host and port, or the path."""
        return Address(self.host, self.port, self.path)

    @property
    def is_local(self) -> bool:
        if self.path or self.host == "localhost":
            return True
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False


def parse(text: str) -> Address:
    """Read an address as typed or pasted. Errors never repeat the text: it may hold a token."""
    rest = text.strip(_PADDING)
    if rest.startswith("unix:"):
        return Address(path=_socket_path(rest))
    scheme, separator, after = rest.partition("://")
    if separator:
        if scheme.lower() != "outboard":
            raise InvalidArgument(f"an address has no scheme but outboard://; write {_FORMS}")
        rest = after
    rest, _, options = rest.partition("?")
    if options:
        raise InvalidArgument("this version of Outboard knows no address options (after '?')")
    token, separator, place = rest.rpartition("@")
    token = parse_token(token) if separator else ""
    if place.startswith("unix:"):
        return Address(path=_socket_path(unquote(place)), token=token)
    if not (match := _HOST_PORT.fullmatch(place)):
        raise InvalidArgument(f"the address {_fault(place)}; write {_FORMS}")
    if (port := int(match["port"])) > 65535:
        raise InvalidArgument(f"the address has port {port}, but ports end at 65535")
    return Address(host=(match["ipv6"] or match["name"]).lower(), port=port, token=token)


def parse_token(text: str) -> str:
    token = text.strip(_PADDING)
    if not _TOKEN.fullmatch(token):
        raise InvalidArgument("a token is 1 to 256 ASCII characters, with no spaces")
    return token


def _socket_path(place: str) -> str:
    path = place.removeprefix("unix:").removeprefix("//")
    if not path or "\0" in path:
        raise InvalidArgument("the address has no usable path after 'unix:'")
    return str(Path(path).expanduser().absolute())


def _fault(place: str) -> str:
    if not place:
        return "is empty"
    if any(character.isspace() for character in place):
        return "has a space or a second line in it"
    if place.count(":") > 1 and not place.startswith("["):
        return "needs brackets around an IPv6 host, as in [::1]:7410"
    if not re.search(r":[0-9]{1,5}/?$", place):
        return "does not end in a port number"
    return "has no valid host"
