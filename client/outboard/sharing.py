"""Keeping JAX arrays on the server under a name. Each function imports JAX only when called."""

from __future__ import annotations

import os
from typing import Any


def publish(name: str, tree: Any, *, share: bool = False, persist: bool = False) -> None:
    """Keep a pytree of arrays under a name, in place of what had it. No array is copied.

    It outlives this program, and counts against this token's quota. With `share`, other tokens can
    attach it too. With `persist`, it is on the server's disk by the time this returns.
    """
    from outboard.plugin import publishing

    publishing.publish(name, tree, share, persist)


def attach(
    name: str | os.PathLike[str],
    *,
    like: Any = None,
    owner: str | None = None,
    checkpoint: bool = False,
) -> Any:
    """Return a published pytree, or a checkpoint under the server's --data-dir as a dict.

    The arrays share the stored ones' memory, and nothing done to them changes those. The token's
    own name comes first; `owner` or `checkpoint` chooses among others. `like` is a pytree of the
    same structure, for classes that cannot be rebuilt from their arrays alone.
    """
    from outboard.plugin import publishing

    return publishing.attach(name, owner, checkpoint, like)


def unpublish(name: str) -> None:
    """Delete a name, from the server's disk too. Those who have attached it keep it."""
    from outboard.plugin import publishing

    publishing.unpublish(name)
