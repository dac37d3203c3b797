"""One unbroken stream of frames to and from a server, over links that come and go.

The writing thread makes every decision: it connects, sends again what a cut has lost, and gives up.
The reading thread only reads one link after another, and reports how each began and ended.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from outboard.wire import resets
from outboard.wire.channel import CONNECT_SECONDS
from outboard.wire.link import Link, LinkEnded
from outboard.wire.patience import EXIT_SECONDS, Backoff
from outboard.wire.proving import Unproven
from outboard_proto import errors, framing, processes
from outboard_proto.errors import Error
from outboard_proto.framing import Placer, RawFrame
from outboard_proto.replay import Acks, Replay
from outboard_proto.sizes import format_size
from outboard_proto.v1.outboard_pb2 import Batch, Hello, Process, Replies, Resume, Welcome

_log = logging.getLogger("outboard")

GOODBYE_SECONDS = 1
_FAILURES_BEFORE_DIAGNOSIS = 6  # which costs connections of its own


class Closed(Exception):
    """Raised on the writing thread, some time after `close`."""


class Tether:
    """`deliver` takes each frame of replies once, in order. `ring` has the writer call `tend`."""

    def __init__(
        self,
        server: str,
        dial: Callable[[], Link],
        deliver: Callable[[Replies, memoryview], None],
        place: Placer,
        ring: Callable[[], None],
    ) -> None:
        self.receipts = Acks()
        self.needs_tending = False
        self.is_settled = threading.Event()
        """Clear while it is connecting."""
        self._address = server
        self._where = f"the Outboard server at {server}"
        self._dial, self._deliver, self._place, self._ring = dial, deliver, place, ring
        self._replay: Replay[RawFrame] = Replay()
        self._resets = resets.Resets()
        self._attempts = itertools.count(1)
        self._welcome = Welcome()
        self._server: Process | None = None
        self._link: Link | None = None
        self._replies_before_link = 0
        self._is_being_read = self._is_closing = self._awaits_room = False
        self._owes_goodbye = self._has_said_goodbye = False
        self._link_at_close: Link | None = None
        self._news = threading.Event()
        self._links: SimpleQueue[Link | None] = SimpleQueue()
        self._reports: SimpleQueue[Welcome | Exception] = SimpleQueue()
        self.reader = threading.Thread(None, self._read, "outboard-replies", daemon=True)
        self.reader.start()  # now, since Python may start no thread while it exits

    # For any thread.

    def close(self) -> None:
        """Ask the server to end the session. Never blocks."""
        self._is_closing = True
        self._link_at_close = self._link
        self._say_goodbye()
        self._summon_writer()

    def cut_short(self) -> None:
        """After `close`: stop waiting on a link that has not answered."""
        if self._link_at_close is not None:
            self._link_at_close.cancel()

    def _say_goodbye(self) -> None:
        link = self._link
        if self.is_settled.is_set() and link is not None and not self._has_said_goodbye:
            self._has_said_goodbye = True
            if self._owes_goodbye:
                link.overtake(self._resume_frame(goodbye=True))
            else:
                link.cancel()

    def disown(self) -> None:
        if (link := self._link) is not None:
            link.disown()

    # For the writing thread.

    def open(self, hello: Hello) -> Welcome:
        link = self._link = self._dial()
        outcome = self._greet(link, framing.encode(Batch(hello=hello)), CONNECT_SECONDS)
        if not isinstance(outcome, Welcome):
            raise link.explain(outcome)
        self._welcome, self._server = outcome, processes.if_visible(outcome.process)
        self._owes_goodbye = bool(outcome.secret)
        self.is_settled.set()
        link.confirm()
        return outcome

    def write(self, end: int, frame: RawFrame) -> None:
        """Send a batch that brings the count of commands to `end`. Blocks through a pause."""
        if self.needs_tending or self._replay.is_full():
            self.tend()
        self._replay.add(end, frame)
        self._link.write(frame)  # type: ignore[union-attr]

    def tend(self) -> None:
        """Return once a batch can be written. Raises if none ever can."""
        while True:
            self._awaits_room, self.needs_tending = True, False
            self._news.clear()
            if self._is_closing:
                raise Closed
            if not self._reports.empty():
                self._recover(self._await_ending())
            elif self.receipts.is_due():
                assert self._link is not None
                self._link.write(framing.encode(Batch(received=self.receipts.report())))
            elif self._replay.is_full():
                self._news.wait()
            else:
                self._awaits_room = False
                return

    def stop_reading(self) -> None:
        """After this, `deliver` is not called again."""
        if self._is_being_read:
            self._say_goodbye()
            ending = self._await_ending(GOODBYE_SECONDS)
            self._owes_goodbye &= not (isinstance(ending, LinkEnded) and ending.closes_session)
        self._deliver = lambda replies, data: None
        self._place = lambda message, size: None
        self._replay.clear()
        self.is_settled.set()

    def leave(self) -> None:
        """Try once more to say goodbye if the server may not have heard it, and free the rest."""
        try:
            if self._owes_goodbye and not processes.has_ended(self._server):
                self._try(GOODBYE_SECONDS, goodbye=True)
            if self._is_being_read:
                self._await_ending(0)
        finally:
            self._links.put(None)
            self._close_link()

    def _recover(self, ending: Exception) -> None:
        self.is_settled.clear()
        if not isinstance(ending, LinkEnded):
            raise ending
        cause = _cause(ending)
        # Something on the way finds a message too large, and would do so again.
        if ending.code == errors.ResourceExhausted.code and not ending.closes_session:
            raise self._lost(cause, errors.ResourceExhausted)
        self._check(ending)
        is_reset = resets.is_reset(ending)
        if not self._welcome.secret:
            raise self._lost(f"{cause}. {resets.ADVICE}" if is_reset else cause)
        grace = self._welcome.grace_seconds
        if not is_reset or self._resets.is_news(time.monotonic()):
            _log.warning(
                "outboard: the connection to %s broke; reconnecting for up to %g seconds%s",
                *(self._address, grace, f". {resets.ADVICE}" if is_reset else ""),
            )
        welcome = self._reconnect(grace)
        assert self._link is not None
        self.is_settled.set()
        frames = self._replay.after(welcome.received)
        if is_reset and frames and self._resets.is_stuck(welcome.received, len(frames[0])):
            cause = (
                f"a message of {format_size(len(frames[0]))} never gets through. {resets.ADVICE}"
            )
            raise self._lost(cause, errors.ResourceExhausted)
        for frame in frames:
            self._link.write(frame)

    def _reconnect(self, grace: float) -> Welcome:
        deadline = time.monotonic() + grace
        # A link that brought nothing may break again at once, and must not make this spin.
        backoff = Backoff(at_once=self.receipts.count > self._replies_before_link)
        limit = f"within {grace:g} seconds, its --resume-grace"
        failures = 0
        while True:
            self._news.clear()
            if not self._is_closing:
                self._news.wait(min(backoff.next_pause(), deadline - time.monotonic()))
            if self._is_closing:
                raise Closed
            if _program_has_ended() and deadline > (sooner := time.monotonic() + EXIT_SECONDS):
                deadline, limit = sooner, f"within {EXIT_SECONDS:g} seconds of the program's end"
            outcome = self._try(min(max(deadline - time.monotonic(), 1), CONNECT_SECONDS))
            if isinstance(outcome, Welcome):
                return outcome
            self._check(outcome)
            if (failures := failures + 1) >= _FAILURES_BEFORE_DIAGNOSIS:
                self._diagnose(outcome)
            if time.monotonic() >= deadline:
                self._owes_goodbye = False
                raise self._lost(f"it could not be reached again {limit} ({_cause(outcome)})")

    def _check(self, ending: LinkEnded | None) -> None:
        """Raise if the session is known to be over."""
        if isinstance(ending, Unproven) and self._link is not None:
            self._owes_goodbye, error = False, self._link.explain(ending)
            raise self._lost(str(error), type(error))
        if ending and (ending.closes_session or ending.code == errors.Unauthenticated.code):
            self._owes_goodbye = False
            if ending.code == errors.Unavailable.code:
                raise self._lost(ending.details)
            raise errors.from_code(
                ending.code or errors.Aborted.code,
                f"{self._where} ended this session: {ending.details or 'it was closed'}; "
                "its arrays are gone",
            )
        if processes.has_ended(self._server):
            raise self._lost("the server's process has ended")

    def _diagnose(self, ending: LinkEnded | None) -> None:
        """Raise if trying again cannot help, as when a new server has another certificate."""
        if self._link is not None and ending and ending.code == errors.Unavailable.code:
            error = self._link.explain(ending)
            if not isinstance(error, errors.Unavailable):
                self._owes_goodbye = False
                raise self._lost(str(error), type(error))

    def _lost(self, cause: str, kind: type[Error] = errors.Unavailable) -> Error:
        return kind(f"lost {self._where}, and this session's arrays are gone: {cause}")

    def _try(self, seconds: float, goodbye: bool = False) -> Welcome | LinkEnded | None:
        self._close_link()
        try:
            link = self._link = self._dial()
        except errors.Unavailable as error:
            return LinkEnded(error.code, str(error))
        except Error as error:
            if goodbye:
                return None
            raise self._lost(str(error), type(error)) from None
        return self._greet(link, self._resume_frame(goodbye), seconds)

    def _resume_frame(self, goodbye: bool) -> bytes:
        resume = Resume(
            session_id=self._welcome.session_id,
            secret=self._welcome.secret,
            attempt=next(self._attempts),
            received=self.receipts.count,
            goodbye=goodbye,
        )
        return framing.encode(Batch(hello=Hello(resume=resume)))

    def _greet(self, link: Link, hello: bytes, seconds: float) -> Welcome | LinkEnded | None:
        self._replies_before_link = self.receipts.count
        link.write(hello)
        self._is_being_read = True
        self._links.put(link)
        try:
            report = self._reports.get(timeout=seconds)
        except Empty:
            self._await_ending(0)
            return None
        self._is_being_read = isinstance(report, Welcome)
        if isinstance(report, Welcome | LinkEnded):
            return report
        raise report

    def _await_ending(self, seconds: float | None = None) -> Exception:
        """How the reader's link ended. It is cancelled after `seconds`."""
        while True:
            try:
                report = self._reports.get(timeout=seconds)
            except Empty:
                assert self._link is not None
                self._link.cancel()
                seconds = None
            else:
                if not isinstance(report, Welcome):
                    self._is_being_read = False
                    return report

    def _close_link(self) -> None:
        if (link := self._link) is not None:
            link.close()
            self._link = None

    # For the reading thread.

    def _read(self) -> None:
        for link in iter(self._links.get, None):
            is_welcome = False
            try:
                with contextlib.closing(link.read(self._place)) as frames:
                    self._reports.put(framing.decode(Replies, next(frames))[0].welcome)
                    is_welcome = True
                    for frame in frames:
                        replies, data = framing.decode(Replies, frame)
                        self._deliver(replies, data)
                        self._replay.acknowledge(replies.acknowledged)
                        if self.receipts.add(frame) and not self.needs_tending:
                            self._summon_writer()
                        elif self._awaits_room:
                            self._news.set()
            except Exception as ending:
                self._reports.put(ending)
                if is_welcome:
                    self._summon_writer()

    def _summon_writer(self) -> None:
        self.needs_tending = True
        self._news.set()
        self._ring()


def _cause(ending: LinkEnded | None) -> str:
    return ending.cause if ending else "it did not answer"


def _program_has_ended() -> bool:
    return not any(not thread.daemon and thread.is_alive() for thread in threading.enumerate())
