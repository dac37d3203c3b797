"""Stopping a server: letting its work finish, and telling its clients why their sessions end."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from outboard_proto.errors import Error, Unavailable
from outboard_proto.v1.status_pb2 import SessionStatus

if TYPE_CHECKING:
    from outboard_server.host import Host

_log = logging.getLogger(__name__)

QUIET_SECONDS = 1
_LOOK_SECONDS = 0.1
_STEP_SECONDS = 1


def drain(host: Host, seconds: float, is_cut_short: Callable[[float], bool]) -> None:
    """Refuse new sessions, and end the others once all are quiet or the time is up.

    `is_cut_short` waits for as long as it is told to, unless the server must stop at once.
    """
    host.roster.refusal = Unavailable("the server is stopping, and takes no new sessions")
    started = last_work = time.monotonic()
    status = host.status()
    if seconds and status.sessions:
        _log.info("stopping: running work has %g s to finish; a second signal stops it", seconds)
    reason = "the server was stopped"
    while sessions := [session for session in status.sessions if not session.is_lost]:
        now = time.monotonic()
        if now - last_work >= QUIET_SECONDS and not any(map(_is_busy, sessions)):
            break
        if now - started >= seconds:
            if seconds:
                reason += f", and gave running work {seconds:g} s to finish (--drain)"
            break
        if is_cut_short(min(_LOOK_SECONDS, started + seconds - now)):
            break
        executions, status = status.executions, host.status()
        if status.executions != executions:
            last_work = time.monotonic()
    end_sessions(host, Unavailable(reason))


def end_sessions(host: Host, reason: Error) -> None:
    host.roster.refusal = reason
    finish(lambda: host.roster.end(lambda _: True, reason))


def finish(step: Callable[[], object]) -> None:
    """Give a step its chance before the exit. It may be stuck behind XLA or a disk."""
    thread = threading.Thread(None, step, "outboard-stopping", daemon=True)
    thread.start()
    thread.join(_STEP_SECONDS)


def _is_busy(session: SessionStatus) -> bool:
    return session.queued > 0 or 0 < session.idle_seconds < QUIET_SECONDS
