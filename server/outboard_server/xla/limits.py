"""Limits on a program's values and nesting, past which XLA overflows an integer or its stack."""

from __future__ import annotations

import graphlib
import math
from collections import defaultdict
from typing import Any

from jaxlib.mlir import ir

from outboard_proto.errors import InvalidArgument, ResourceExhausted, Unimplemented

MAX_ELEMENTS = 1 << 56
MAX_TOTAL_ELEMENTS = 1 << 58  # at 16 bytes each, their sum still fits XLA's integers
MAX_RANK = 128
MAX_NESTING = 160  # XLA has overflowed its stack at 250
MAX_TUPLE_NESTING = 32


class Sizes:
    """Counts the elements of a program's values."""

    def __init__(self) -> None:
        self._total = 0
        self._known: dict[Any, int] = {}

    def add(self, type: Any) -> None:
        if (elements := self._known.get(type)) is None:
            elements = self._known[type] = _elements(type)
        self._total += elements
        if self._total > MAX_TOTAL_ELEMENTS:
            raise ResourceExhausted(
                "the program's values have more than 2^58 elements in all, "
                "which no device could hold"
            )


def _elements(type: Any, depth: int = 0) -> int:
    if isinstance(type, ir.TupleType):
        if depth == MAX_TUPLE_NESTING:
            raise ResourceExhausted(f"the program nests tuples past the limit of {depth}")
        return sum(_elements(type.get_type(index), depth + 1) for index in range(type.num_types))
    if not isinstance(type, ir.RankedTensorType | ir.MemRefType):
        return 0
    if type.rank > MAX_RANK:
        raise ResourceExhausted(
            f"the program has a value with {type.rank} axes, past the limit of {MAX_RANK}"
        )
    encoding = getattr(type, "encoding", None)
    if encoding is not None and "bounds" in str(encoding):
        # XLA takes it on trust that a length which the program computes is within its bound.
        raise Unimplemented(f"bounded dynamic shapes are not supported, such as {type}")
    # XLA multiplies the other lengths even when one is zero. Unknown ones are negative.
    elements: int = math.prod(length for length in type.shape if length > 0)
    if elements > MAX_ELEMENTS:
        raise ResourceExhausted(f"the program makes a {type}, which no device could hold")
    return elements


class Nesting:
    """Measures how deep regions and calls lie within each other."""

    def __init__(self) -> None:
        self._depths: dict[str, int] = defaultdict(int)  # of each function
        self._calls: dict[str, dict[str, int]] = defaultdict(dict)  # the deepest of each callee

    def add(self, operation: Any, callees: list[str]) -> None:
        """For an operation that has regions or calls functions."""
        depth = 0
        while operation.name != "func.func":
            depth += 1
            _check_depth(depth)
            if (operation := operation.parent) is None:
                return
        function = operation.attributes["sym_name"].value
        self._depths[function] = max(self._depths[function], depth)
        calls = self._calls[function]
        for callee in callees:
            calls[callee] = max(calls.get(callee, 0), depth)

    def check(self) -> None:
        try:
            callees_first = list(graphlib.TopologicalSorter(self._calls).static_order())
        except graphlib.CycleError as cycle:
            raise InvalidArgument(
                f"the program's function {cycle.args[1][0]!r} calls itself, which XLA cannot do"
            ) from None
        depths = self._depths
        for function in callees_first:
            for callee, depth in self._calls[function].items():
                depths[function] = max(depths[function], depth + depths[callee])
            _check_depth(depths[function])


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ResourceExhausted(
            f"the program nests loops, branches and calls past the limit of {MAX_NESTING}"
        )
