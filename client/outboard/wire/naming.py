"""Names that go to a server: a session's own, for `status` and `top`, and those of its objects."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import socket
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from outboard import settings
from outboard_proto.errors import InvalidArgument

_MAX_ARGUMENT_CHARACTERS = 60
_OPTION = re.compile(r"(--?|\+*)[A-Za-z][\w.-]{0,31}", re.ASCII)
_NUMBER = re.compile(r"-?(?:[0-9]{1,6}(?:\.[0-9]{0,8})?|\.[0-9]{1,8})(?:[eE][-+]?[0-9]{1,2})?")
_CONFIGURATION = re.compile(r"[\w./~-]*?([\w.-]{1,24}\.(?:ya?ml|toml|json|gin|py))", re.ASCII)
_SECRET = re.compile(r"pass|pw|pin|secret|token|key|auth|cred|otp|code|^-p$", re.IGNORECASE)


def check_text(text: str, limit: int = 1024) -> str:
    """Refuse at once a name that could not be sent, or that the server would refuse later."""
    with contextlib.suppress(TypeError, UnicodeError):
        str.encode(text)
        if len(text) <= limit:
            return text
    raise InvalidArgument(
        f"a name or a path is text of at most {limit} characters, unlike {text!r:.80}"
    )


def session_name() -> str:
    name = settings.read("OUTBOARD_NAME") or default_name(sys.argv)
    return name.encode(errors="replace").decode()


def default_name(command: Sequence[str]) -> str:
    """What tells a sweep's runs apart comes last, which `top` keeps of a long name."""
    user = str(os.getuid())
    with contextlib.suppress(KeyError, OSError):  # containers often run as a user with no name
        user = getpass.getuser()
    script = Path(command[0] if command and command[0] else "python")
    program = script.parent.name if script.name == "__main__.py" else script.name
    arguments = list(_harmless(command[1:]))
    while len(" ".join(arguments)) > _MAX_ARGUMENT_CHARACTERS:
        del arguments[0]
    return " ".join([f"{user}@{socket.gethostname()}", program, *arguments, f"#{os.getpid()}"])


def _harmless(arguments: Sequence[str]) -> Iterator[str]:
    """Short numbers and configuration files, with their options. Other text may be a secret."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        option, separator, value = argument.rpartition("=")
        if not separator and before.startswith("-") and "=" not in before:
            option, separator = ("", "") if _NUMBER.fullmatch(before) else (before, " ")
        if separator and (_SECRET.search(option) or not _OPTION.fullmatch(option)):
            continue
        if _NUMBER.fullmatch(value):
            yield option + separator + value
        elif file := _CONFIGURATION.fullmatch(value):
            yield option + separator + file[1]
