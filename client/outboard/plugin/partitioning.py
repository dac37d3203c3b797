"""Answers the server's partitioner, for `custom_partitioning` and `inspect_array_sharding`."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

from outboard.plugin import jax_internals
from outboard_proto.v1.programs_pb2 import Partitioned, Partitioning

_INSPECTOR = struct.Struct("PP")  # jaxlib's C function, and the Python one that it calls


def answer(question: Partitioning, live_code: bytes) -> tuple[Partitioned, bytes]:
    """`live_code` is the program if this process has just lowered it, and otherwise empty."""
    key = question.key
    shapes = [jax_internals.Shape(operand.shape) for operand in question.operands]
    shardings = list(map(_sharding, question.operands))
    sharding = _sharding(question.result)
    if question.step == Partitioning.STEP_INSPECT:
        _inspect(key, sharding, live_code)
        return Partitioned(), b""
    if key not in jax_internals.partition_rules.get():
        raise LookupError("the program's partition rules are not in this process; lower it again")
    shape = jax_internals.Shape(question.result.shape)
    code, operands = b"", []
    if question.step == Partitioning.STEP_PROPAGATE:
        result = jax_internals.propagate_sharding(sharding, shape, key)
    elif question.step == Partitioning.STEP_INFER:
        result = jax_internals.infer_sharding(shapes, shardings, shape, key)
    else:
        code, operands, result = jax_internals.partition(shapes, shardings, shape, sharding, key)
    answer = Partitioned(operands=map(_serialize, operands))
    if result is not None:
        answer.result = _serialize(result)
    return answer, code


def _inspect(key: bytes, sharding: Any, live_code: bytes) -> None:
    """The key is an address, so follow it only if it is one that this process wrote."""
    function, _ = _INSPECTOR.unpack(jax_internals.encode_inspector(print))
    claimed_function, inspector = _INSPECTOR.unpack(key)
    if claimed_function == function and key in live_code:
        ctypes.cast(inspector, ctypes.py_object).value(sharding)


def _sharding(value: Partitioning.Value) -> Any:
    if not value.HasField("sharding"):
        return None
    proto = jax_internals.OpSharding()
    proto.ParseFromString(value.sharding)
    return jax_internals.sharding_from_proto(proto)


def _serialize(sharding: Any) -> bytes:
    return bytes(sharding.to_proto().SerializeToString())
