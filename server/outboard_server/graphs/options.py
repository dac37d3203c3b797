"""A function's optimizer options."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

from outboard_proto.errors import InvalidArgument

_XLA_PASSES = {
    "common_subgraph_elimination": "cse",
    "arithmetic_optimization": "algsimp",
    "constant_folding": "constant_folding",
}


@dataclass(frozen=True, slots=True)
class Options:
    function_optimization: bool = True
    """Calls of other functions are inlined."""
    common_subgraph_elimination: bool = True
    """XLA computes equal expressions once."""
    arithmetic_optimization: bool = True
    """XLA simplifies algebra, such as a transpose of a transpose."""
    constant_folding: bool = True
    """XLA computes expressions of constants as it compiles."""
    shape_optimization: bool = True
    """Shape, ShapeN, Rank and Size become constants, and reshapes that change nothing go."""
    debug_stripper: bool = False
    """Assert and CheckNumerics go."""
    pin_to_host_optimization: bool = False
    """The host computes small integer tensors that follow from constants and shapes."""
    auto_mixed_precision: bool = False
    """Float32 matrix products and convolutions run in bfloat16; all else stays float32."""

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> Options:
        valid = [field.name for field in fields(cls)]
        for name, value in given.items():
            if name not in valid or not isinstance(value, bool):
                raise InvalidArgument(
                    f"{reprlib.repr(name)}: {reprlib.repr(value)} is not an optimizer option; "
                    f"each of these is true or false: {', '.join(valid)}"
                )
        return cls(**{name: bool(value) for name, value in given.items()})

    def for_callee(self, callee: Options) -> Options:
        """A program has its outermost function's options, and a callee keeps the two that
        change what it computes."""
        return replace(
            self,
            debug_stripper=self.debug_stripper or callee.debug_stripper,
            auto_mixed_precision=self.auto_mixed_precision or callee.auto_mixed_precision,
        )

    def for_xla(self) -> dict[str, str]:
        """The compiler options, as `jax.jit` takes them."""
        disabled = [name for option, name in _XLA_PASSES.items() if not getattr(self, option)]
        return {"xla_disable_hlo_passes": ",".join(disabled)} if disabled else {}
