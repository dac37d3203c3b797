"""When a client tries again to reach its server, and when it gives up."""

from __future__ import annotations

import random

FIRST_PAUSE_SECONDS = 0.02
LONGEST_PAUSE_SECONDS = 2.0
EXIT_SECONDS = 5.0
"""How long a program that has ended waits for its server, to finish callbacks and updates."""


class Backoff:
    """No pause at first, then ever longer ones, with jitter so that clients do not come as one."""

    def __init__(self) -> None:
        self._random = random.Random()  # the program's own sequence must not depend on cuts
        self._pause = 0.0

    def reset(self) -> None:
        self._pause = 0.0

    def next_pause(self) -> float:
        pause = self._pause
        self._pause = min(max(2 * pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
        return pause * self._random.uniform(0.5, 1)
