"""Timelines: what a program waited for, beside what the server did for it."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

PARTS_VARIABLE = "OUTBOARD_TIMELINE_PARTS"
"""Set by `outboard run --timeline`: the folder in which each process leaves its events."""


@contextlib.contextmanager
def timeline(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a Chrome trace of the block, for every session of this process.

    Open it in Perfetto. It is written even if the block raises.
    """
    from outboard.timelines import chrome
    from outboard.timelines.recorder import Recorder

    file = chrome.claim(path)
    recorder, has_finished = Recorder(), False
    try:
        yield
        has_finished = True
    finally:
        chrome.write(recorder.stop(awaits_work=has_finished), file)


def record_process() -> None:
    """Record until this process ends, if `outboard run` has asked for that."""
    if not (folder := os.environ.get(PARTS_VARIABLE)):
        return
    from outboard.timelines import parts
    from outboard.timelines.recorder import Recorder

    recorder, pid = Recorder(), os.getpid()

    @atexit.register
    def finish() -> None:
        if os.getpid() == pid:
            parts.leave(recorder.stop(awaits_work=False), Path(folder))
