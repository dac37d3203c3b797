"""Bounds the requests of callers who have shown no token, in number and in time."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

REQUEST_SECONDS = 15


class ConcurrencyLimiter:
    """A newcomer displaces the oldest, so that idlers cannot lock a real probe out."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._present: dict[asyncio.Timeout, None] = {}

    @contextlib.asynccontextmanager
    async def slot(self, seconds: float | None) -> AsyncIterator[None]:
        """The block ends with TimeoutError if it is displaced, or its time is up."""
        if len(self._present) >= self._limit:
            del self._present[oldest := next(iter(self._present))]
            if not oldest.expired():
                oldest.reschedule(0)
        async with asyncio.timeout(seconds) as timeout:
            self._present[timeout] = None
            try:
                yield
            finally:
                self._present.pop(timeout, None)
