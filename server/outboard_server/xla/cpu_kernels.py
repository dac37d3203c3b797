"""The shapes that jaxlib's CPU kernels assume, LAPACK's above all.

They take their sizes from one operand, and read and write the other buffers unchecked.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from outboard_proto.errors import InvalidArgument

SPARSE_PRODUCT = "cpu_csr_sparse_dense_ffi"

# Operands, then results. A letter is an axis, after the batch axes that all share; "." has only
# those. `_derived` gives the lengths that follow from others.
_LAPACK = {
    "sdcz potrf": "nn -> nn .",
    "sdcz getrf": "mn -> mn k .",
    "sdcz geqrf": "mn -> mn k",
    "sdcz geqp3": "mn n -> mn n k",
    "sd orgqr": "mn t -> mn",
    "cz ungqr": "mn t -> mn",
    "sd ormqr": "aq t mn -> mn",
    "cz unmqr": "aq t mn -> mn",
    "sdcz trsm": "aa mn -> mn",
    "sdcz gesdd": "mn -> mn k mu vn .",
    "sdcz gesvd": "mn -> mn k mu vn .",
    "sd syevd": "nn -> nn n .",
    "cz heevd": "nn -> nn n .",
    "sd geev": "nn -> n n nn nn .",
    "cz geev": "nn -> n nn nn .",
    "sd gees": "nn -> nn nn n n . .",
    "cz gees": "nn -> nn nn n . .",
    "sdcz gehrd": "nn -> nn l .",
    "sd sytrd": "nn -> nn n l l .",
    "cz hetrd": "nn -> nn n l l .",
    "sdcz gtsv": "n n n nr -> n n n nr .",
}
SIGNATURES = {
    f"lapack_{precision}{routine}_ffi": signature
    for names, signature in _LAPACK.items()
    for precisions, routine in [names.split()]
    for precision in precisions
} | {
    "tridiagonal_solve_perturbed_ffi": "n n n nr -> nr",
    "cpu_digamma_ffi": ". -> .",
    "cpu_lgamma_ffi": ". -> .",
    SPARSE_PRODUCT: "z p z cr -> nr",
}


def make_safe(target: str, operation: Any, config: Mapping[str, Any]) -> None:
    """Refuse a call whose buffers disagree. `config` holds the call's attributes."""
    signature = SIGNATURES[target]
    for name in ("mode", "side"):  # LAPACK ignores their case, but the sizes below do not
        if config.get(name, 0) >= ord("a"):
            raise InvalidArgument(f"the {name} of {target} must be a capital letter")
    operands, results = (side.split() for side in signature.split(" -> "))
    types = [
        value.type for value in (*list(operation.operands)[: len(operands)], *operation.results)
    ]
    lengths = None
    if all(isinstance(type, ir.RankedTensorType) for type in types):
        if len(operation.operands) < len(operands) or len(operation.results) != len(results):
            return  # XLA refuses these counts itself, before it calls the kernel
        is_vector = target == SPARSE_PRODUCT and types[-1].rank == 1
        patterns = [pattern.strip(".r" if is_vector else ".") for pattern in operands + results]
        lengths = _match(patterns, [list(type.shape) for type in types])
    if (
        lengths is None
        or any(lengths.get(axis, n) != n for axis, n in _derived(lengths, config).items())
        or lengths.get("t", 0) > lengths.get("q", lengths.get("n", 0))
        or (target == SPARSE_PRODUCT and types[0].rank != 1)
    ):
        raise InvalidArgument(
            f"the operands and results of {target} do not fit together: they are "
            f"{', '.join(map(str, types[:16]))}, but their last axes must follow `{signature}`"
        )
    if target == SPARSE_PRODUCT:
        _clamp_indices(operation, lengths["z"], lengths["c"])


def _match(patterns: Sequence[str], shapes: Sequence[list[int]]) -> dict[str, int] | None:
    batch = shapes[0][: max(0, len(shapes[0]) - len(patterns[0]))]
    lengths: dict[str, int] = {}
    for pattern, shape in zip(patterns, shapes, strict=True):
        if len(shape) != len(batch) + len(pattern) or shape[: len(batch)] != batch:
            return None
        for axis, length in zip(pattern, shape[len(batch) :], strict=True):
            if lengths.setdefault(axis, length) != length:
                return None
    return None if any(length < 0 for length in (*batch, *lengths.values())) else lengths


def _derived(lengths: Mapping[str, int], config: Mapping[str, Any]) -> dict[str, int]:
    m, n = lengths.get("m", 0), lengths.get("n", 0)
    is_left = config.get("left") is True or config.get("side") == ord("L")
    derived = {"k": min(m, n), "l": max(0, n - 1), "p": n + 1, "a": m if is_left else n}
    if config.get("mode") == ord("A"):  # all singular vectors
        derived |= {"u": m, "v": n}
    elif config.get("mode") != ord("N"):  # with none, their buffers are not used
        derived |= {"u": min(m, n), "v": min(m, n)}
    return derived


def _clamp_indices(operation: Any, entries: int, columns: int) -> None:
    """The sparse product follows its indices wherever they lead, and they are a client's data."""
    if entries and not columns:
        raise InvalidArgument(f"a sparse matrix with no columns cannot have {entries} entries")
    with operation.context, operation.location, ir.InsertionPoint(operation):
        for position, highest in ((1, entries), (2, max(0, columns - 1))):
            indices = operation.operands[position]
            element = indices.type.element_type
            low, high = (
                stablehlo.constant(
                    ir.DenseElementsAttr.get_splat(
                        ir.RankedTensorType.get([], element), ir.IntegerAttr.get(element, bound)
                    )
                )
                for bound in (0, highest)
            )
            operation.operands[position] = stablehlo.clamp(low, indices, high)
