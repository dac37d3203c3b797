"""A link that begins on a gRPC call, and moves its frames to a lane once one is open.

A thread of the link's own opens the lane, so the session never waits for that. Then it stays with
the call, which still notices silence and brings the server's last word.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Generator, Sequence
from queue import Empty, SimpleQueue

from outboard.wire import lane_dialing
from outboard.wire.endpoint import TRANSPORT_VARIABLE
from outboard.wire.grpc_link import GrpcLink
from outboard.wire.link import LinkEnded
from outboard_proto import errors, framing, transports
from outboard_proto.addresses import Address
from outboard_proto.framing import Placer, RawFrame
from outboard_proto.transports import SocketTransport
from outboard_proto.v1.outboard_pb2 import LaneOffer, Replies

_log = logging.getLogger("outboard")

LAST_WORD_SECONDS = 0.5
"""How long after a lane has broken the call may still say why."""


class LaneLink(GrpcLink):
    def __init__(self, address: Address, transport: str) -> None:
        self._is_forced = transport != "auto"
        self._wanted: Sequence[str] = [transport] if self._is_forced else transports.NAMES
        super().__init__(address, self._wanted)
        self._lane: SocketTransport | None = None
        self._is_over = False
        self._writing = threading.Lock()
        self._outcome: SimpleQueue[str] = SimpleQueue()  # why there is no lane, or empty
        self._to_watch: SimpleQueue[Generator[RawFrame] | None] = SimpleQueue()
        self._from_call: SimpleQueue[RawFrame | Exception] = SimpleQueue()

    def confirm(self) -> None:
        if self._is_forced and (trouble := self._outcome.get()):
            raise errors.FailedPrecondition(self._complaint(trouble))

    def write(self, frame: RawFrame) -> None:
        with self._writing:
            if (lane := self._lane) is None:
                if not self._is_over:
                    super().write(frame)
                return
            is_large = len(frame) > lane.largest_frame
            try:
                lane.send(transports.SWITCH if is_large else frame)
            except OSError:
                lane.shut()
                return
            if is_large:
                super().write(frame)

    def read(self, place: Placer | None = None) -> Generator[RawFrame]:
        frames = super().read()
        is_watched = False
        try:
            welcome = next(frames)
            self._start_moving(framing.decode(Replies, welcome)[0].welcome.lanes)
            yield welcome
            while (frame := next(frames)) != transports.SWITCH:
                yield frame
            is_watched = True
            self._to_watch.put(frames)
            self._outcome.put("")
            yield from self._read_lane(place)
        finally:
            self._shut_lane()
            self._outcome.put("the connection broke")
            if not is_watched:
                self._to_watch.put(None)
                frames.close()

    def cancel(self) -> None:
        super().cancel()
        self._shut_lane()

    def close(self) -> None:
        with self._writing:
            self._is_over, self._lane = True, None
        super().close()

    def disown(self) -> None:
        super().disown()
        if (lane := self._lane) is not None:
            lane.disown()

    def _shut_lane(self) -> None:
        self._is_over = True
        if (lane := self._lane) is not None:
            lane.shut()

    def _complaint(self, trouble: str) -> str:
        return (
            f"{TRANSPORT_VARIABLE} is {self._wanted[0]}, but that lane to {self._channel.route} "
            f"cannot be used: {trouble}. With auto, gRPC takes its place"
        )

    # For the reading thread.

    def _start_moving(self, offer: LaneOffer) -> None:
        try:
            threading.Thread(None, self._move, "outboard-lane", [offer], daemon=True).start()
        except RuntimeError as error:  # as when Python is exiting
            self._outcome.put(str(error))

    def _read_lane(self, place: Placer | None) -> Generator[RawFrame]:
        """It ends only once the link's thread has let go of the call."""
        lane = self._lane
        item: RawFrame | Exception = b""
        assert lane is not None
        try:
            with contextlib.suppress(OSError):
                while True:
                    item = lane.receive(place)
                    if item == transports.SWITCH:
                        item = self._from_call.get()
                    if isinstance(item, Exception):
                        raise item
                    yield item
            with contextlib.suppress(Empty):
                while not isinstance(
                    item := self._from_call.get(timeout=LAST_WORD_SECONDS), Exception
                ):
                    pass
                raise item
            raise LinkEnded(errors.Unavailable.code, f"its {lane.name} lane broke")
        finally:
            self.cancel()
            while not isinstance(item, Exception):
                item = self._from_call.get()
            del item, lane  # or the traceback would keep the lane open

    # For the link's own thread.

    def _move(self, offer: LaneOffer) -> None:
        try:
            self._switch(lane_dialing.open_lane(self._channel, offer, self._wanted))
        except Exception as trouble:
            _log.debug("outboard: staying on gRPC: %s", trouble)
            self._outcome.put(str(trouble))
            return
        if (frames := self._to_watch.get()) is not None:
            try:
                for frame in frames:
                    self._from_call.put(frame)
            except Exception as ending:
                self._from_call.put(ending.with_traceback(None))
                self._shut_lane()

    def _switch(self, lane: SocketTransport) -> None:
        with self._writing:
            self._lane = lane
            if self._is_over:
                self._lane = None
            else:
                super().write(transports.SWITCH)
