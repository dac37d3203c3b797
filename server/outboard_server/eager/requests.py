"""Replies to the op API's requests, at once or from the background."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from outboard_proto import framing
from outboard_proto.errors import Error, ResourceExhausted
from outboard_proto.v1.ops_pb2 import OpReply
from outboard_proto.v1.outboard_pb2 import Reply
from outboard_server.eager.execution import as_error
from outboard_server.eager.objects import Objects

if TYPE_CHECKING:
    from outboard_server.session import Session

MAX_REPLY_BYTES = framing.MAX_FRAME_BYTES // 2


class Requests:
    def __init__(self, session: Session, objects: Objects) -> None:
        self._session = session
        self._objects = objects

    def answer(self, id: int, reply: OpReply) -> None:
        if (size := reply.ByteSize()) > MAX_REPLY_BYTES:
            reason = f"the reply has {size} bytes, past the limit of {MAX_REPLY_BYTES}"
            self.refuse(id, ResourceExhausted(reason))
        else:
            self._session.replies.post(Reply(id=id, op=reply))

    def refuse(self, id: int, error: Error) -> None:
        self._session.replies.post_outcome(id, error)

    def answer_later(
        self, id: int, work: Callable[[], OpReply], lane: Hashable = None, makes: bool = False
    ) -> None:
        """With id 0 there is no reply. `makes`: the id awaits an object that `work` fills in."""

        def task() -> None:
            try:
                reply = work()
            except Exception as fault:
                if makes:
                    with self._session.lock:
                        self._objects.abandon(id)
                if id:
                    self.refuse(id, as_error("a request", fault))
            else:
                if id:
                    self.answer(id, reply)
            self._session.replies.flush()

        self._session.background.submit(task, lane)
