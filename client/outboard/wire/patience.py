"""When a client tries again to reach its server, and when it gives up."""

from __future__ import annotations

import random

FIRST_PAUSE_SECONDS = 0.02
LONGEST_PAUSE_SECONDS = 2.0
EXIT_SECONDS = 5.0
"""How long a program that has ended waits for its server, to finish callbacks and updates."""


class Backoff:
    """Ever longer pauses, with jitter so that a server's clients do not come back as one."""

    def __init__(self, at_once: bool) -> None:
        self._random = random.Random()  # the program's own sequence must not depend on cuts
        self._pause = 0.0 if at_once else FIRST_PAUSE_SECONDS

    def next_pause(self) -> float:
        pause = self._pause
        self._pause = min(max(2 * pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
        return pause * self._random.uniform(0.5, 1)
