"""The gradient tape. It records steps and walks them backwards; the server differentiates each."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from outboard.eager import trees
from outboard.eager.context import context
from outboard.eager.tensors import Tensor
from outboard.eager.variables import Variable
from outboard_proto.errors import FailedPrecondition, InvalidArgument

_ADDENDS = 64  # in one AddN

Backward = Callable[[Mapping[int, Tensor], Sequence[int]], Mapping[int, Tensor]]
"""From cotangents by output position, and the input positions wanted, to gradients by position."""


class _Step(NamedTuple):
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    backward: Backward


class GradientTape:
    """Inside `with`, records this thread's ops on watched tensors and on variables."""

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._persistent = persistent
        self._watches_variables = watch_accessed_variables
        self._trace = context.trace
        self._is_used = False
        # By id(), since == on tensors is an op. Holding the tensors keeps their ids unique.
        self._tracked: dict[int, Tensor] = {}
        self._reads: dict[Hashable, list[Tensor]] = {}
        self._variables: dict[Hashable, Variable] = {}
        self._steps: list[_Step] = []

    def __enter__(self) -> Self:
        self._check_usable()
        if self in context.tapes:
            raise FailedPrecondition("this tape is already recording")
        context.tapes += (self,)
        return self

    def __exit__(self, *_: object) -> None:
        context.tapes = tuple(tape for tape in context.tapes if tape is not self)

    def watch(self, tensors: Any) -> None:
        """Record what is computed from a tensor or a variable, or from any in a list or dict."""
        for each in _differentiables("watch", tensors):
            if isinstance(each, Variable):
                self._variables[each._key] = each
            else:
                self._tracked[id(each)] = each

    def watched_variables(self) -> list[Variable]:
        return list(self._variables.values())

    def gradient(self, target: Any, sources: Any, output_gradients: Any = None) -> Any:
        """The gradient of the sum of the targets for each source, or None if it is unconnected."""
        self._check_usable()
        groups = [self._tensors_of(source) for source in _differentiables("gradient", sources)]
        targets = _differentiables("gradient", target)
        seeds: list[Any] = [None] * len(targets)
        if output_gradients is not None:
            seeds = []
            trees.match(trees.outline(target), output_gradients, seeds)
        others = tuple(tape for tape in context.tapes if tape is not self or self._persistent)
        with context.changed(tapes=others, scope=None):
            found = self._walk(list(zip(targets, seeds, strict=True)), groups)
            results = [_sum([found[id(x)] for x in group if id(x) in found]) for group in groups]
        if not self._persistent:
            self._is_used = True
            self._tracked, self._reads, self._steps = {}, {}, []
        return trees.rebuild(sources, iter(results))

    def _walk(
        self, seeded: list[tuple[Tensor | Variable, Any]], groups: list[list[Tensor]]
    ) -> dict[int, Tensor]:
        sources = {id(tensor) for group in groups for tensor in group}
        reached, steps = set(sources), []
        for step in self._steps:
            if wanted := [i for i, tensor in enumerate(step.inputs) if id(tensor) in reached]:
                reached.update(map(id, step.outputs))
                steps.append((step, wanted))
        parts: dict[int, list[Tensor]] = {}
        for target, seed in seeded:
            if isinstance(target, Variable):
                raise InvalidArgument("a target is a tensor; read() the variable under the tape")
            if id(target) in reached and _is_inexact(target):
                parts.setdefault(id(target), []).append(_seed(target, seed))
        found = {}
        for step, wanted in reversed(steps):
            cotangents = {}
            for position, tensor in enumerate(step.outputs):
                if (total := _sum(parts.pop(id(tensor), []))) is not None:
                    cotangents[position] = total
                    if id(tensor) in sources:
                        found[id(tensor)] = total
            if cotangents:
                for position, gradient in step.backward(cotangents, wanted).items():
                    parts.setdefault(id(step.inputs[position]), []).append(gradient)
        totals = {key: _sum(each) for key, each in parts.items() if key in sources}
        return found | {key: total for key, total in totals.items() if total is not None}

    def _tensors_of(self, source: Tensor | Variable) -> list[Tensor]:
        if isinstance(source, Variable):
            return self._reads.get(source._key, [])
        return [source] if id(source) in self._tracked else []

    def _check_usable(self) -> None:
        if self._is_used:
            raise FailedPrecondition(
                "this tape has given its gradient; make it with persistent=True to ask again"
            )
        if self._trace is not context.trace:
            raise FailedPrecondition(
                "a tape works inside the one traced function that made it, or outside all"
            )

    def _record(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], backward: Backward
    ) -> None:
        if not self._tracked.keys().isdisjoint(map(id, inputs)):
            self._steps.append(_Step(inputs, tuple(outputs), backward))
            self._tracked.update(zip(map(id, outputs), outputs, strict=True))

    def _record_read(self, variable: Variable, value: Tensor) -> None:
        if not self._is_used and (self._watches_variables or variable._key in self._variables):
            self._variables.setdefault(variable._key, variable)
            self._reads.setdefault(variable._key, []).append(value)
            self._tracked[id(value)] = value


def _differentiables(user: str, tree: Any) -> list[Tensor | Variable]:
    found = trees.leaves(tree)
    for leaf in found:
        if not isinstance(leaf, Tensor | Variable):
            raise InvalidArgument(f"{user} takes tensors and variables, not {type(leaf).__name__}")
    return found


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "fc" or tensor.dtype.name == "bfloat16"


def _seed(target: Tensor, given: Any) -> Tensor:
    if given is None:
        return target._op("OnesLike")
    seed: Tensor = target._session._as_tensor(given, target.dtype, target.device)
    if not target.spec.admits(seed.spec):
        raise InvalidArgument(f"the target is {target.spec}, but its gradient is {seed.spec}")
    return seed


def _sum(parts: Sequence[Tensor]) -> Tensor | None:
    while len(parts) > 1:
        groups = [parts[start : start + _ADDENDS] for start in range(0, len(parts), _ADDENDS)]
        parts = [each[0]._op("AddN", *each[1:]) if each[1:] else each[0] for each in groups]
    return parts[0] if parts else None
