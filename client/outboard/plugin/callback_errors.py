"""The errors of host callbacks that the program has yet to be given.

An error travels through the server to its program's outputs and their dependants, and comes back
as text alone. So that text starts with the number of the launch that failed.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable

from outboard.plugin.callers import Caller

_LABEL = re.compile(r"a host callback of launch (\d+) failed")

_unreported: dict[int, tuple[threading.Thread, str]] = {}


def add(caller: Caller, traceback: str) -> str:
    """Return the text to send to the server. A launch fails once, however many callbacks raise."""
    _unreported.setdefault(caller.number, (caller.thread, traceback))
    return _labelled(caller.number, traceback)


def is_from_callback(error: BaseException) -> bool:
    return _LABEL.search(str(error)) is not None


def mark_reported(error: BaseException) -> bool:
    """The program is being given this error. Return whether that is the first time."""
    numbers = _LABEL.findall(str(error)) if _unreported else []
    return sum(_unreported.pop(int(number), None) is not None for number in numbers) > 0


def take(is_wanted: Callable[[threading.Thread], bool]) -> list[str]:
    """The errors of some threads' launches, oldest first. The caller must report them."""
    return [
        _labelled(number, traceback)
        for number, (thread, traceback) in sorted(_unreported.copy().items())
        if is_wanted(thread) and _unreported.pop(number, None) is not None
    ]


def _labelled(number: int, traceback: str) -> str:
    return f"a host callback of launch {number} failed:\n{traceback}"


os.register_at_fork(after_in_child=_unreported.clear)
