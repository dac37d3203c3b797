"""The shape cache: what the server has said of dtypes and shapes, so that none is asked twice.

Every tensor has an abstract value, or aval. The results of one operation on inputs with the same
avals share theirs, so what is learnt of one holds in every later iteration of a loop. No I/O.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from outboard_proto import shapes
from outboard_proto.shapes import TensorSpec

MAX_AVALS = 1 << 17

new_uid = itertools.count().__next__


class AbstractValue:
    __slots__ = ("is_exact", "is_settled", "spec", "uid")

    def __init__(self, is_exact: bool, spec: TensorSpec | None = None) -> None:
        self.is_exact = is_exact
        """Whether its tensors have one shape, and not just one dtype."""
        self.spec = spec
        """What is known to hold for all of them."""
        self.is_settled = spec is not None
        """Whether there is no more to learn."""
        self.uid = new_uid()
        """Stands for it in keys. Once settled, avals that say the same have the same."""

    def learn(self, spec: TensorSpec) -> None:
        if self.is_settled:
            return
        self.spec = spec if self.is_exact else TensorSpec(None, spec.dtype)
        if not self.is_exact or shapes.is_known(spec.shape):
            self.uid = aval_of(self.spec).uid
            self.is_settled = True


@functools.lru_cache(maxsize=1 << 14)
def aval_of(spec: TensorSpec) -> AbstractValue:
    return AbstractValue(shapes.is_known(spec.shape), spec)


class _Use(NamedTuple):
    """An operation that was sent before the server had said what its inputs are."""

    operation: int
    inputs: Sequence[AbstractValue]
    outputs: Sequence[AbstractValue]
    unsettled: list[AbstractValue]


class ShapeCache:
    """The avals of operations' results, by the uids of an operation and of its inputs.

    A program runs ahead of the answers, so most results are first filed under uids that later
    change. Then they are filed again, or learn from those that are there already.

    Any thread may call. A race or an interrupt can only lose what will be learnt again.
    """

    def __init__(self) -> None:
        self._avals: dict[tuple[int, ...], Sequence[AbstractValue]] = {}
        self._waiting: dict[AbstractValue, list[_Use]] = {}
        self._size = 0
        self.get = self._avals.get

    def add(
        self, key: tuple[int, ...], inputs: Sequence[AbstractValue], count: int, follows_specs: bool
    ) -> Sequence[AbstractValue]:
        self._size += count + len(key)
        if self._size > MAX_AVALS:
            self._avals.clear()
            self._waiting.clear()
            self._size = count + len(key)
        is_exact = follows_specs and all(aval.is_exact for aval in inputs)
        avals = self._avals[key] = [AbstractValue(is_exact) for _ in range(count)]
        self._refile([_Use(key[0], inputs, avals, list(inputs))])
        return avals

    def learn(self, aval: AbstractValue, spec: TensorSpec) -> None:
        """Take in what the server said of a tensor with this aval."""
        self._refile(self._teach(aval, spec))

    def _teach(self, aval: AbstractValue, spec: TensorSpec) -> list[_Use]:
        aval.learn(spec)
        return self._waiting.pop(aval, []) if aval.is_settled else []

    def _refile(self, uses: list[_Use]) -> None:
        while uses:
            operation, inputs, outputs, unsettled = use = uses.pop()
            while unsettled and unsettled[-1].is_settled:
                unsettled.pop()
            if unsettled:
                self._waiting.setdefault(unsettled[-1], []).append(use)
                continue
            known = self._avals.setdefault((operation, *[aval.uid for aval in inputs]), outputs)
            for aval, twin in zip(outputs, known, strict=True):
                if twin.spec is not None:
                    uses += self._teach(aval, twin.spec)
