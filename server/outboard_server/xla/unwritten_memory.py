"""Rewrites a program to see zeros wherever XLA would leave memory unwritten.

Such memory holds what it held before, which may be another token's data.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from outboard_proto.errors import InvalidArgument
from outboard_proto.formats import xla_pb2

_ALLOCATIONS = ("AllocateBuffer", "CreateBuffer")
_ATTENTION = "__cudnn$fmha"
_HOST_MEMORY_SPACE = 5
_SHARDINGS = ("mhlo.sharding", "sdy.sharding")

# A solver's results, before its last, which is the status. It always writes those marked "+". It
# writes the others only if it succeeds, and those with a name only if that attribute asks for them.
_SOLVERS = {
    r"lapack_.ges(dd|vd)_ffi": "+ . mode mode",
    r"lapack_.(sy|he)evd_ffi": "+ .",
    r"lapack_[sd]geev_ffi": ". . compute_left compute_right",
    r"lapack_[cz]geev_ffi": ". compute_left compute_right",
    r"lapack_[sd]gees_ffi": "+ mode . . .",
    r"lapack_[cz]gees_ffi": "+ mode . .",
    r"lapack_.gehrd_ffi": "+ .",
    r"lapack_.(sy|he)trd_ffi|(cu|hip)solver_sytrd_ffi": "+ . . .",
    r"(cu|hip)solver_ges(dd|vd[jp]?)_ffi": "+ . compute_uv compute_uv",
    r"(cu|hip)solver_syevd_ffi": "+ .",
    r"(cu|hip)solver_geev_ffi": "+ . left right",
    r"(cu|hip)hybrid_eig_real": ". . left right",
    r"(cu|hip)hybrid_eig_comp": ". left right",
}
_ASKED = (True, *b"ASV")  # LAPACK's letters for all vectors, some, and yes
# These take their sizes from one buffer, and assume that the buffers at these positions are alike.
_ALIKE = {
    r"LayoutConstraint|MoveTo(Host|Device)|annotate_device_placement": slice(None),
    r"(cu|hip)_threefry2x32_ffi|(cpu|cu|hip)_(di|l)gamma_ffi": slice(None),
    r"(cu|hip)sparse_gtsv2_ffi": slice(3, None),
    r"(cu|hip)solver_syrk_ffi": slice(1, None, 3),
}


def concerns(target: str) -> bool:
    """Whether `mask_call` has work to do."""
    return (
        target in (*_ALLOCATIONS, "dce_sink", "ragged_all_to_all", "TopK")
        or target.startswith(_ATTENTION)
        or any(re.fullmatch(pattern, target) for pattern in (*_SOLVERS, *_ALIKE))
    )


def mask_call(target: str, operation: Any, config: Mapping[str, Any]) -> None:
    """`config` holds the custom call's attributes."""
    results = list(operation.results)
    with _before(operation):
        if target in (*_ALLOCATIONS, "dce_sink"):
            _replace_with_zeros(results)
        elif target.startswith(_ATTENTION):
            _check_arrays(target, results)
            _replace_with_zeros(results[-1:])  # its workspace
        elif target == "ragged_all_to_all":
            _clamp_slices(operation)
        elif target == "TopK":
            _check_top_k(operation)
    for pattern, roles in _SOLVERS.items():
        if re.fullmatch(pattern, target):
            _mask_solver(target, operation, roles.split(), config)
    for pattern, positions in _ALIKE.items():
        if re.fullmatch(pattern, target):
            _check_alike(target, [*operation.operands, *results], positions)
    if target in _ALLOCATIONS:
        operation.erase()


def mask_ragged_dot(operation: Any) -> None:
    """Its kernels skip what no group covers. Other composites are left alone."""
    if operation.name.endswith(".composite"):
        if not operation.attributes["name"].value.endswith(".ragged_dot"):
            return
        numbers = operation.attributes["composite_attributes"]["ragged_dot_dimension_numbers"]
        batch, _, contracting, _, (ragged,), _ = (np.array(each).tolist() for each in numbers)
    else:
        text = str(operation.attributes["ragged_dot_dimension_numbers"])
        batch, contracting, (ragged,) = (
            json.loads(found[1])
            if (found := re.search(rf"lhs_{name}_\w+ = (\[.*?\])", text))
            else []
            for name in ("batching", "contracting", "ragged")
        )
    lhs, _, sizes = operation.operands
    with _before(operation):
        operation.operands[2] = sizes = stablehlo.maximum(sizes, _full(sizes.type, 0))
    last = sizes.type.rank - 1

    def is_covered(shape: list[int]) -> Any:
        type = ir.RankedTensorType.get(shape, sizes.type.element_type)
        if ragged in contracting:  # then each group has a result of its own
            batched = min(last, len(batch))
            totals, axes = _sum(sizes, range(batched, last)), [*range(1, batched + 1), 0]
            return _compare(_full(type, 0), "LT", stablehlo.broadcast_in_dim(type, totals, axes))
        free = [axis for axis in range(lhs.type.rank) if axis not in (*batch, *contracting)]
        totals = stablehlo.broadcast_in_dim(type, _sum(sizes, [last]), list(range(last)))
        return _compare(stablehlo.iota(type, [*batch, *free].index(ragged)), "LT", totals)

    _mask(operation.result, is_covered)


def is_indexed_attention(target: str, operation: Any) -> bool:
    """Packed or paged attention follows offsets unchecked, and skips the gaps between them."""
    if not target.startswith(_ATTENTION):
        return False
    try:
        config = json.loads(operation.attributes["backend_config"].value)
        (attention,) = (value for name, value in config.items() if "fmha" in name.lower())
        # Protobuf's JSON has two spellings of a field's name.
        fields = [(name.replace("_", "").lower(), value) for name, value in attention.items()]
    except (AttributeError, KeyError, TypeError, ValueError):
        return True
    plain = {"maxsegperbatch": 1, "ispagedattention": False}
    return any(value != plain.get(name, value) for name, value in fields)


def names_host_memory(function: Any) -> bool:
    attributes = function.attributes
    texts = (str(attributes[name]) for name in ("arg_attrs", "res_attrs") if name in attributes)
    return any("_host" in text or f"S({_HOST_MEMORY_SPACE})" in text for text in texts)


def allocates_on_host(optimized_program: bytes) -> bool:
    """XLA drops the first value of an array that it offloads slice by slice, whatever it is."""
    module = xla_pb2.HloModuleWithConfig.FromString(optimized_program).hlo_module
    return any(
        each.custom_call_target in _ALLOCATIONS
        and each.shape.layout.memory_space == _HOST_MEMORY_SPACE
        for computation in module.computations
        for each in computation.instructions
    )


def _mask_solver(target: str, operation: Any, roles: list[str], config: Mapping[str, Any]) -> None:
    _check_arrays(target, [*operation.operands, *operation.results])
    if len(operation.results) != len(roles) + 1:
        return  # XLA refuses the count itself, before it calls the kernel
    *results, status = operation.results
    is_empty = any(0 in operand.type.shape for operand in operation.operands)

    def has_succeeded(shape: list[int]) -> Any:
        type = ir.RankedTensorType.get(shape, status.type.element_type)
        each = stablehlo.broadcast_in_dim(type, status, list(range(status.type.rank)))
        return _compare(each, "EQ", _full(type, 0))

    for result, role in zip(results, roles, strict=True):
        if role == "+":
            continue
        if is_empty or (role != "." and config.get(role) not in _ASKED):
            with _before(operation):
                _replace_with_zeros([result])
        else:
            _mask(result, has_succeeded)


def _check_arrays(target: str, values: Sequence[Any]) -> None:
    for value in values:
        if not isinstance(value.type, ir.RankedTensorType):
            raise InvalidArgument(f"{target} takes and returns arrays, unlike {value.type}")


def _check_alike(target: str, values: Sequence[Any], positions: slice) -> None:
    types = [value.type for value in values]
    elements = {getattr(type, "element_type", type) for type in types}
    if len(set(types[positions])) > 1 or len(elements) > 1:
        raise _misfit(target, types)


def _check_top_k(operation: Any) -> None:
    types = [value.type for value in (*operation.operands, *operation.results)]
    if types and isinstance(last := types[-1], ir.TupleType):
        types[-1:] = map(last.get_type, range(last.num_types))
    if len(types) < 3:
        return  # XLA refuses the count itself
    if len(types) == 3 and all(isinstance(t, ir.RankedTensorType) and t.rank for t in types):
        operand, values, indices = types
        if (
            values.shape == indices.shape
            and values.shape[:-1] == operand.shape[:-1]
            and values.shape[-1] <= operand.shape[-1]
            and (values.element_type, str(indices.element_type)) == (operand.element_type, "i32")
        ):
            return
    raise _misfit("TopK", types)


def _misfit(target: str, types: Sequence[Any]) -> InvalidArgument:
    return InvalidArgument(
        f"the operands and results of {target} do not fit together: they are "
        f"{', '.join(map(str, types[:16]))}"
    )


def _clamp_slices(operation: Any) -> None:
    """A ragged all-to-all sends whatever lies at its offsets, inside the array or not."""
    source, target, starts, sizes, target_starts, _ = operation.operands
    zero = _full(starts.type, 0)
    rooms = []
    for position, offsets, array in ((2, starts, source), (4, target_starts, target)):
        length = _full(starts.type, array.type.shape[0])
        operation.operands[position] = offsets = stablehlo.clamp(zero, offsets, length)
        rooms.append(stablehlo.subtract(length, offsets))
    operation.operands[3] = stablehlo.clamp(zero, sizes, stablehlo.minimum(*rooms))


@contextlib.contextmanager
def _before(operation: Any) -> Iterator[None]:
    with operation.context, operation.location, ir.InsertionPoint(operation):
        yield


def _mask(result: Any, is_written: Callable[[list[int]], Any]) -> None:
    """Have its users see zeros, except where `is_written` for its shape is true."""
    uses, operation = [(use.owner, use.operand_number) for use in result.uses], result.owner
    if not uses:
        return
    with operation.context, operation.location, ir.InsertionPoint.after(operation):
        masked = stablehlo.select(is_written(result.type.shape), result, _full(result.type, 0))
    for user, position in uses:
        user.operands[position] = masked


def _replace_with_zeros(results: Sequence[Any]) -> None:
    for result in results:
        zeros, theirs = _zeros(result.type), result.owner.attributes
        for name in _SHARDINGS:
            if name in theirs and len(result.owner.results) == 1:
                zeros.owner.attributes[name] = theirs[name]
        result.replace_all_uses_with(zeros)


def _zeros(type: Any) -> Any:
    if isinstance(type, ir.TupleType):
        return stablehlo.tuple([_zeros(type.get_type(index)) for index in range(type.num_types)])
    if isinstance(type, ir.MemRefType):
        zeros = _full(ir.RankedTensorType.get(type.shape, type.element_type), 0)
        return stablehlo.custom_call([type], [zeros], "Pin")
    return stablehlo.create_token() if type == stablehlo.TokenType.get() else _full(type, 0)


def _full(type: Any, number: int) -> Any:
    if not isinstance(type, ir.RankedTensorType) or not type.has_static_shape:
        raise InvalidArgument(f"the program needs an array of a static shape in place of {type}")
    scalar = stablehlo.constant(ir.DenseElementsAttr.get(np.array(number, np.int64)))
    scalar = stablehlo.convert(ir.RankedTensorType.get([], type.element_type), scalar)
    return stablehlo.broadcast_in_dim(type, scalar, [])


def _compare(left: Any, direction: str, right: Any) -> Any:
    return stablehlo.compare(left, right, stablehlo.ComparisonDirectionAttr.get(direction))


def _sum(value: Any, axes: Sequence[int]) -> Any:
    scalar = ir.RankedTensorType.get([], value.type.element_type)
    shape = [length for axis, length in enumerate(value.type.shape) if axis not in axes]
    type = ir.RankedTensorType.get(shape, scalar.element_type)
    reduction = stablehlo.ReduceOp([type], [value], [_full(scalar, 0)], list(axes))
    block = reduction.body.blocks.append(scalar, scalar)
    with ir.InsertionPoint(block):
        stablehlo.return_([stablehlo.add(*block.arguments)])
    return reduction.result
