"""Stopping a server: letting its work finish, and telling its clients why their sessions end."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from outboard_proto.errors import Unavailable
from outboard_server.host import Host

_log = logging.getLogger(__name__)

QUIET_SECONDS = 1
_LOOK_SECONDS = 0.1
_STEP_SECONDS = 1


def drain(host: Host, seconds: float, is_cut_short: Callable[[float], bool]) -> None:
    """Refuse new sessions, and end the others once all are quiet or the time is up.

    `is_cut_short` waits for as long as it is told to, unless the server must stop at once.
    """
    host.refuse_sessions(Unavailable("the server is stopping, and takes no new sessions"))
    started = time.monotonic()
    status = host.status()
    if seconds and status.sessions:
        _log.info(
            "stopping: running work has %g s to finish; a second signal stops it",
            seconds,
            extra={"event": "draining", "sessions": len(status.sessions)},
        )
    reason = "the server was stopped"
    while sessions := [session for session in status.sessions if not session.is_lost]:
        now = time.monotonic()
        is_quiet = all(session.idle_seconds >= QUIET_SECONDS for session in sessions)
        if is_quiet and now - started >= QUIET_SECONDS:
            break
        if now - started >= seconds:
            if seconds:
                reason += f", and gave running work {seconds:g} s to finish (--drain)"
            break
        if is_cut_short(min(_LOOK_SECONDS, started + seconds - now)):
            break
        status = host.status()
    finish(lambda: host.end_sessions(Unavailable(reason)))


def finish(step: Callable[[], object]) -> None:
    """Give a step its chance before the exit. It may be stuck behind XLA or a disk."""
    thread = threading.Thread(None, step, "outboard-stopping", daemon=True)
    thread.start()
    thread.join(_STEP_SECONDS)
