"""Writing events in Chrome's trace event format."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from outboard.timelines.events import WAIT, Event
from outboard_proto.errors import FailedPrecondition

Entry = dict[str, object]


def claim(path: str | os.PathLike[str]) -> Path:
    """Fail now, and not when the program is over, if the file cannot be written."""
    file = Path(path).expanduser().absolute()
    with _explaining(file):
        file.open("a").close()
    return file


def write(events: Sequence[Event], file: Path) -> None:
    entries = ",\n".join(map(json.dumps, _entries(events)))
    with _explaining(file):
        file.write_text(f'{{"displayTimeUnit": "ms", "traceEvents": [\n{entries}\n]}}\n')


@contextlib.contextmanager
def _explaining(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FailedPrecondition(
            f"cannot write a timeline to {str(file)!r}: {error.strerror}"
        ) from None


def _entries(events: Sequence[Event]) -> Iterator[Entry]:
    """The format's processes are the groups, programs first, and its threads their rows."""
    origin = min((event.started for event in events), default=0)
    groups: dict[tuple[bool, str], dict[str, list[Event]]] = defaultdict(lambda: defaultdict(list))
    for event in events:
        groups[event.category != WAIT, event.group][event.row].append(event)
    threads = itertools.count(len(groups) + 1)
    for pid, ((_, group), rows) in enumerate(sorted(groups.items()), 1):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": group}}
        yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
        for row, in_row in sorted(rows.items()):
            for track in _without_overlaps(in_row):
                place = {"pid": pid, "tid": next(threads)}
                yield {"ph": "M", "name": "thread_name", **place, "args": {"name": row}}
                for event in track:
                    yield _complete(event, origin) | place


def _complete(event: Event, origin: float) -> Entry:
    return {
        "ph": "X",
        "cat": event.category,
        "name": event.name,
        "ts": round((event.started - origin) * 1e6, 3),
        "dur": round((event.ended - event.started) * 1e6, 3),
        "args": event.details,
    }


def _without_overlaps(events: list[Event]) -> list[list[Event]]:
    """Viewers drop a thread's events if they overlap without nesting."""
    tracks: list[list[Event]] = []
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for event in sorted(events, key=lambda event: event.started):
        while busy and busy[0][0] <= event.started:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(tracks))
            tracks.append([])
        track = heapq.heappop(free)
        tracks[track].append(event)
        heapq.heappush(busy, (event.ended, track))
    return tracks
