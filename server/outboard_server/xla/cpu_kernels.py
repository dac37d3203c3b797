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


def check_call(target: str, operation: Any, config: Mapping[str, Any]) -> None:
    """Refuse a call whose buffers disagree. `config` holds the call's attributes."""
    values = [*operation.operands, *operation.results]
    signature = SIGNATURES[target]
    shapes = [
        list(v.type.shape) if isinstance(v.type, ir.RankedTensorType) else [-1] for v in values
    ]
    if target == SPARSE_PRODUCT and len(shapes[-1]) == 1:  # with a vector
        signature = signature.replace("r", "")
    operands, _, results = signature.partition(" -> ")
    patterns = [pattern.strip(".") for pattern in (*operands.split(), *results.split())]
    counts = len(operands.split()), len(results.split())
    lengths = None
    if counts == (len(operation.operands), len(operation.results)):
        lengths = _match(patterns, shapes)
    if (
        lengths is None
        or any(lengths.get(axis, n) != n for axis, n in _derived(lengths, config).items())
        or lengths.get("t", 0) > lengths.get("q", lengths.get("n", 0))
        or (target == SPARSE_PRODUCT and len(shapes[0]) != 1)
    ):
        given = ", ".join(str(value.type) for value in values[:16])
        raise InvalidArgument(
            f"the operands and results of {target} do not fit together: they are {given}, "
            f"but their last axes must follow the pattern `{signature}`"
        )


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


def clamp_indices(operation: Any) -> None:
    """The sparse product follows its indices wherever they lead, and they are a client's data."""
    entries, columns = (operation.operands[position].type.shape[0] for position in (0, 3))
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
