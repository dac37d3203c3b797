"""What the current thread is inside of: tapes, a trace and a device scope."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outboard.eager.devices import CustomDevice
    from outboard.eager.session import Session
    from outboard.eager.tape import GradientTape
    from outboard.eager.tracing import Trace


class _Context(threading.local):
    tapes: tuple[GradientTape, ...] = ()
    trace: Trace | None = None
    scope: tuple[Session, int | CustomDevice] | None = None

    @contextlib.contextmanager
    def changed(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        try:
            vars(self).update(values)
            yield
        finally:
            vars(self).update(before)

    def trace_of(self, session: Session) -> Trace | None:
        trace = self.trace
        return trace if trace is not None and trace.session is session else None


context = _Context()
