"""Addresses: `outboard://[TOKEN@]HOST:PORT[?OPTION]`, `HOST:PORT` or `unix:PATH`."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, unquote

from outboard_proto.errors import InvalidArgument

HASH_PIN_PREFIX = "sha256:"

_FORMS = "outboard://[TOKEN@]HOST:PORT, HOST:PORT or unix:PATH"
_PADDING = " \t\r\n\ufeff\u00a0\"'"
_TOKEN = re.compile(r"[!-~]{1,256}")
_HOST = r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+(?:%[\w.-]+)?)\]|(?P<name>[\w.-]+))"
_HOST_PORT = re.compile(_HOST + r":(?P<port>[0-9]{1,5})/?", re.ASCII)
_HOST_ALONE = re.compile(_HOST, re.ASCII)
_TLS_NAME = re.compile(r"\w[\w-]{0,62}(?:\.[\w-]{1,63})*|[0-9a-f:.]*:[0-9a-f:.]*", re.ASCII)
_PIN = re.compile(rf"[\w-]{{44}}|{HASH_PIN_PREFIX}[0-9a-f]{{64}}", re.ASCII)


@dataclass(frozen=True)
class Address:
    """Where a server listens. Only `with_secret` shows the token."""

    host: str = ""
    port: int = 0
    path: str = ""
    token: str = field(default="", repr=False)
    pin: str = ""
    """`?pin=`: use TLS, with the server that has this key."""
    tls_name: str | None = None
    """`?tls` or `?tls=NAME`: use TLS, with a server that an authority knows by this name.

    An empty one stands for the host.
    """
    shortcut: Address | None = None
    """Where the server listens, if it is this user's on this machine. No text can set it."""

    def __str__(self) -> str:
        if self.path:
            return f"unix:{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def with_secret(self) -> str:
        """The one string that a client needs."""
        place = f"unix:{quote(self.path)}" if self.path else str(self)
        if self.pin:
            place += f"?pin={self.pin}"
        elif self.tls_name is not None:
            place += f"?tls={self.tls_name}" if self.tls_name else "?tls"
        return f"outboard://{self.token}@{place}" if self.token else f"outboard://{place}"

    @property
    def asks_for_tls(self) -> bool:
        return bool(self.pin) or self.tls_name is not None

    @property
    def place(self) -> Address:
        """Only the host and port, or the path."""
        return Address(self.host, self.port, self.path)

    @property
    def is_local(self) -> bool:
        ip = self._ip()
        return bool(self.path) or self.host == "localhost" or (ip is not None and ip.is_loopback)

    @property
    def is_wildcard(self) -> bool:
        return (ip := self._ip()) is not None and ip.is_unspecified

    def _ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None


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
    rest, _, option = rest.partition("?")
    token, separator, place = rest.rpartition("@")
    token = parse_token(token) if separator else ""
    if place.startswith("unix:"):
        return _with_option(Address(path=_socket_path(unquote(place)), token=token), option)
    if not (match := _HOST_PORT.fullmatch(place)):
        raise InvalidArgument(f"the address {_fault(place)}; write {_FORMS}")
    if (port := int(match["port"])) > 65535:
        raise InvalidArgument(f"the address has port {port}, but ports end at 65535")
    return _with_option(Address((match["ipv6"] or match["name"]).lower(), port, "", token), option)


def parse_place(text: str, needs_port: bool = True) -> Address:
    """An address that says only where. A port that may be left out reads as 0."""
    text = text.strip(_PADDING)
    address = parse(f"{text}:0" if not needs_port and _HOST_ALONE.fullmatch(text) else text)
    if address != address.place:
        raise InvalidArgument("the address must be only a host and a port, with no token or option")
    return address


def parse_token(text: str) -> str:
    token = text.strip(_PADDING)
    if not _TOKEN.fullmatch(token):
        raise InvalidArgument("a token is 1 to 256 ASCII characters, with no spaces")
    return token


def _with_option(address: Address, option: str) -> Address:
    name, _, value = option.partition("=")
    if not option:
        return address
    if any(character.isspace() for character in option):
        raise InvalidArgument(f"the address {_fault(option)}")
    if name.lower() == "pin":
        value = unquote(value)
        if value.lower().startswith(HASH_PIN_PREFIX):
            value = value.lower()
        if not _PIN.fullmatch(value):
            raise InvalidArgument(
                f"the address's pin is damaged or cut short: it has {len(value)} characters, but a "
                f"pin is 44 letters, digits, - and _, or {HASH_PIN_PREFIX} and 64 hex digits"
            )
        return replace(address, pin=value)
    if name.lower() == "tls":
        value = value.lower()
        if value in ("0", "1", "true", "false", "on", "off", "yes", "no"):
            raise InvalidArgument("the address's ?tls is no switch: write ?tls, or ?tls=HOST")
        if value and not _TLS_NAME.fullmatch(value):
            raise InvalidArgument("the address has no valid host after ?tls=")
        return replace(address, tls_name=value)
    raise InvalidArgument("the address's only options are ?pin=PIN, ?tls and ?tls=HOST")


def _socket_path(place: str) -> str:
    path = place.removeprefix("unix:").removeprefix("//")
    if not path or "\0" in path:
        raise InvalidArgument("the address has no usable path after 'unix:'")
    try:
        return str(Path(path).expanduser().absolute()).encode().decode()
    except UnicodeError:
        raise InvalidArgument("the address's path is not valid UTF-8") from None
    except (RuntimeError, ValueError):
        raise InvalidArgument("the address's path starts with an unknown user's ~") from None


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
