"""Other people's text on its way to a terminal, and the user's on its way to a server."""

from __future__ import annotations

from outboard_proto.errors import InvalidArgument


def printable(text: str) -> str:
    """Spell out control characters, so that none acts as an escape code or reorders a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def sendable(argument: str, what: str) -> str:
    """Without stray spaces. A command line may hold any bytes, but a message only Unicode."""
    try:
        argument.encode()
    except UnicodeEncodeError:
        raise InvalidArgument(f"{what} is not valid UTF-8") from None
    return argument.strip()
