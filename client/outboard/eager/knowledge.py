"""What the server has said of dtypes and shapes, kept so that nothing is asked twice. No I/O.

Every tensor has a `Kind`. The results of one operation on inputs of the same kinds share theirs,
so what is learnt of one result holds for the same step of every later turn of a loop.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from outboard_proto import shapes
from outboard_proto.shapes import TensorSpec

MAX_KINDS = 1 << 17

new_token = itertools.count().__next__


class Kind:
    __slots__ = ("is_exact", "is_settled", "spec", "token")

    def __init__(self, is_exact: bool, spec: TensorSpec | None = None) -> None:
        self.is_exact = is_exact
        """Whether its tensors have one shape, and not just one dtype."""
        self.spec = spec
        """What is known to hold for all of them."""
        self.is_settled = spec is not None
        """Whether there is no more to learn."""
        self.token = new_token()
        """Stands for it in keys. Once settled, kinds that say the same have the same."""

    def learn(self, spec: TensorSpec) -> None:
        """Take in what the server said of one of its tensors."""
        if self.is_settled:
            return
        self.spec = spec if self.is_exact else TensorSpec(None, spec.dtype)
        if not self.is_exact or shapes.is_known(spec.shape):
            self.token = kind_of(self.spec).token
            self.is_settled = True


@functools.lru_cache(maxsize=1 << 14)
def kind_of(spec: TensorSpec) -> Kind:
    return Kind(shapes.is_known(spec.shape), spec)


class Results:
    """The kinds of operations' results, by the tokens of an operation and of its inputs."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[int, ...], Sequence[Kind]] = {}
        self._size = 0
        self.get = self._kinds.get

    def add(self, key: tuple[int, ...], count: int, is_exact: bool) -> Sequence[Kind]:
        self._size += count + len(key)
        if self._size > MAX_KINDS:
            self._kinds.clear()
            self._size = count + len(key)
        kinds = self._kinds[key] = [Kind(is_exact) for _ in range(count)]
        return kinds
