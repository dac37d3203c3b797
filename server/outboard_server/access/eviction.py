"""Ending sessions against their clients' will: when asked to, or when their token has gone."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from outboard_proto.errors import Error, FailedPrecondition
from outboard_server.monitoring.logs import session_fields

if TYPE_CHECKING:
    from outboard_server.host import Host
    from outboard_server.session import Session

_log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 2
_WATCH_SECONDS = 0.5
_POLL_SECONDS = 0.001


class Evictor:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._lock = threading.Lock()
        self._ending: weakref.WeakKeyDictionary[Session, threading.Thread]
        self._ending = weakref.WeakKeyDictionary()
        self._has_guests = threading.Event()
        self.count = 0
        threading.Thread(None, self._watch, "outboard-tokens", daemon=True).start()

    def end(self, sessions: Sequence[Session], reason: Error) -> None:
        """Tell the clients at once. When this returns, the sessions take no more commands.

        A session cannot be freed while it is inside XLA, which may be for ever. Each therefore gets
        a thread, so that it holds up neither the others nor the caller.
        """
        with self._lock:
            for session in sessions:
                if session not in self._ending:
                    arguments = session, reason
                    thread = threading.Thread(None, self._end, "outboard-evict", arguments)
                    thread.daemon = True
                    thread.start()
                    self._ending[session] = thread
                    self.count += 1
            threads = [self._ending[session] for session in sessions]
        for session, thread in zip(sessions, threads, strict=True):
            while thread.is_alive() and not session.closed:
                thread.join(_POLL_SECONDS)

    def await_freed(self, sessions: Sequence[Session]) -> None:
        """Wait a little for the memory of sessions that were ended."""
        with self._lock:
            threads = [self._ending[each] for each in sessions if each in self._ending]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _end(self, session: Session, reason: Error) -> None:
        _log.info(
            "ending session %s: %s", session.id, reason, extra=session_fields(session, "evicted")
        )
        self._host.registry.end(lambda each: each is session, reason)

    def watch_tokens(self) -> None:
        """Read the tokens again and again, until only the owner's sessions are left.

        Another server or an editor may change them.
        """
        self._has_guests.set()

    def _watch(self) -> None:
        reported = ""
        while self._has_guests.wait():
            time.sleep(_WATCH_SECONDS)
            self._has_guests.clear()  # first, since a session may open at any moment
            if any(not each.token.is_owner for each in self._host.registry.sessions()):
                self._has_guests.set()
            try:
                self._host.enforcer.catch_up()
                reported = ""
            except FailedPrecondition as damage:  # no reason to destroy work that is under way
                if reported != (reported := str(damage)):
                    _log.error("only the owner can connect: %s", damage)
