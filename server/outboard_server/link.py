"""What a session needs of a connection to its client, whatever carries it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from outboard_proto.errors import Error


class Link(Protocol):
    """Frames arrive whole and in order until the link is over. One thread sends and one receives.

    `end` and `drop` never block, may come from any thread and more than once, and release a
    thread that waits in `send` or `receive`, even if the client is silent.
    """

    transport: str

    def send(self, frame: bytes) -> None:
        """Blocks while the client does not read. Once the link is over, the frame is dropped."""

    def receive(self, timeout: float | None = None) -> bytes | None:
        """None once no more will come. After a TimeoutError the link can only be ended."""

    def when_over(self, callback: Callable[[], None]) -> None:
        """Call back, on any thread, even if nobody is receiving. The callback must not block."""

    def end(self, reason: Error | None, is_verdict: bool = True) -> None:
        """Tell the client why the link ends. A verdict says that it has no session now."""

    def drop(self) -> None:
        """Break the link without a word, as the network might."""
