"""What is known of a tensor before a program runs: its spec and, if it is small, its elements."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outboard_proto import shapes
from outboard_proto.errors import InvalidArgument
from outboard_proto.shapes import TensorSpec

MAX_STATIC_ELEMENTS = 256


@dataclass(frozen=True, slots=True, eq=False)
class Fact:
    spec: TensorSpec
    elements: NDArray[Any] | None = None
    known: NDArray[np.bool_] | None = None
    """Which of `elements` mean anything, as in the shape of a `[?,3]` tensor. None: all do."""

    @classmethod
    def of(cls, array: NDArray[Any], known: NDArray[np.bool_] | None = None) -> Fact:
        spec = TensorSpec(array.shape, array.dtype)
        return cls(spec, array, None if known is None or known.all() else known)

    @property
    def value(self) -> NDArray[Any] | None:
        """The tensor's value, if all of it is known."""
        return self.elements if self.known is None else None

    def masked(self) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return the elements of a small tensor, and which of them are known."""
        shape = self.spec.known_shape
        if self.elements is None:
            return np.zeros(shape, self.spec.dtype), np.zeros(shape, bool)
        return self.elements, np.ones(shape, bool) if self.known is None else self.known

    def refined(self, spec: TensorSpec, name: str) -> Fact:
        """Merge in a spec that the tensor must also fit."""
        if spec == self.spec:
            return self
        if not spec.admits(self.spec):
            raise InvalidArgument(f"{name} must fit {spec}, but is {self.spec}")
        merged = shapes.merge(self.spec.shape, spec.shape)
        return replace(self, spec=TensorSpec(merged, spec.dtype))


def is_small(spec: TensorSpec) -> bool:
    """Whether the elements of such a tensor are tracked."""
    return shapes.is_known(spec.shape) and (
        math.prod(filter(None, spec.shape)) <= MAX_STATIC_ELEMENTS
    )


def check_static_size(name: str, spec: TensorSpec) -> None:
    if shapes.is_known(spec.shape) and not is_small(spec):
        raise InvalidArgument(
            f"{name} decides shapes, so it may have at most {MAX_STATIC_ELEMENTS} elements, "
            f"but it is {spec}"
        )
