"""`OUTBOARD_*` variables, as shells, env files and manifests really deliver them."""

from __future__ import annotations

import os
import string
from collections.abc import Mapping

# An env file for Docker keeps its quotes, one from Windows its carriage returns, and a secret that
# was made with `echo` its newline.
_PADDING = string.whitespace + "\u00a0\u202f\u200b\ufeff"
_QUOTES = ('""', "''", "\u201c\u201d", "\u2018\u2019")


def read(name: str, environment: Mapping[str, str] = os.environ) -> str:
    """Without the spaces and the pair of quotes around it. Empty stands for unset."""
    text = environment.get(name, "").strip(_PADDING)
    return text[1:-1].strip(_PADDING) if text[:1] + text[1:][-1:] in _QUOTES else text


def tidy_environment() -> None:
    """For a parser that reads the variables itself."""
    for name in [name for name in os.environ if name.startswith("OUTBOARD_")]:
        if text := read(name):
            os.environ[name] = text
        else:
            del os.environ[name]
