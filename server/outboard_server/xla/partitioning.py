"""Calls that XLA's partitioner makes into Python, passed on to the client that is compiling.

`custom_partitioning` and `inspect_array_sharding` leave keys and addresses of the client's process
in a program. Here they are replaced by the server's own before XLA can follow them.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxlib.mlir import ir

from outboard_proto.v1.programs_pb2 import Partitioned, Partitioning
from outboard_server.xla import private
from outboard_server.xla.allowed_targets import INSPECT_SHARDING
from outboard_server.xla.programs import Program
from outboard_server.xla.shardings import read_sharding, write_sharding

Ask = Callable[[Partitioning], tuple[Partitioned, bytes]]

_TARGET = "OutboardClientPartitioning"
_keys = itertools.count()
_calls: dict[bytes, tuple[Ask, bytes]] = {}  # by our key: whom to ask, and the client's key


@contextlib.contextmanager
def asking_client(program: Program, ask: Ask) -> Iterator[None]:
    """Rewrite the program, for one compile inside this block. `ask` checks what it returns."""
    _register_partitioner()
    inspectors, keys = [], []
    try:
        with program.module.context:
            for operation in program.partitioner_calls:
                attributes = operation.attributes
                theirs = bytes(attributes["backend_config"].value_bytes)
                if attributes["call_target_name"].value == INSPECT_SHARDING:
                    inspectors.append(functools.partial(_inspect, ask, theirs))
                    ours = private.encode_inspect_sharding_callback(inspectors[-1])
                else:
                    keys.append(ours := b"%d" % next(_keys))
                    _calls[ours] = ask, theirs
                    attributes["call_target_name"] = ir.StringAttr.get(_TARGET)
                attributes["backend_config"] = ir.StringAttr.get(ours)
        yield
    finally:
        for key in keys:
            del _calls[key]


@functools.cache
def _register_partitioner() -> None:
    register = functools.partial(
        private.register_custom_call_partitioner, _TARGET, _propagate, _partition, _infer, True
    )
    register()
    private.register_plugin_callbacks(register)


def _inspect(ask: Ask, key: bytes, sharding: Any) -> None:
    ask(Partitioning(step=Partitioning.STEP_INSPECT, key=key, result=_value(None, sharding)))


def _propagate(sharding: Any, shape: Any, key: bytes) -> Any:
    answer, _ = _ask(key, Partitioning.STEP_PROPAGATE, (), (), _value(shape, sharding))
    return read_sharding(answer.result)


def _infer(shapes: Sequence[Any], shardings: Sequence[Any], shape: Any, key: bytes) -> Any:
    answer, _ = _ask(key, Partitioning.STEP_INFER, shapes, shardings, _value(shape, None))
    return read_sharding(answer.result) if answer.HasField("result") else None


def _partition(
    shapes: Sequence[Any], shardings: Sequence[Any], shape: Any, sharding: Any, key: bytes
) -> tuple[bytes, list[Any], Any]:
    answer, code = _ask(
        key, Partitioning.STEP_PARTITION, shapes, shardings, _value(shape, sharding)
    )
    return code, list(map(read_sharding, answer.operands)), read_sharding(answer.result)


def _ask(
    key: bytes,
    step: Partitioning.Step,
    shapes: Sequence[Any],
    shardings: Sequence[Any],
    result: Partitioning.Value,
) -> tuple[Partitioned, bytes]:
    ask, theirs = _calls[key]
    operands = map(_value, shapes, shardings)
    return ask(Partitioning(step=step, key=theirs, operands=operands, result=result))


def _value(shape: Any, sharding: Any) -> Partitioning.Value:
    return Partitioning.Value(
        shape="" if shape is None else str(shape),
        sharding=None if sharding is None else write_sharding(sharding),
    )
