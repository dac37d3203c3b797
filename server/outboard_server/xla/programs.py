"""A client's program: parsed, checked, and given a key that ignores where its source lay."""

from __future__ import annotations

import hashlib
import importlib
import io
import math
import re
from dataclasses import dataclass, field
from typing import Any

from jax._src.interpreters import mlir
from jaxlib import _jax
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from outboard_proto import dtypes
from outboard_proto.errors import InvalidArgument, ResourceExhausted, Unimplemented
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.programs_pb2 import Compile
from outboard_server.xla.errors import translate

MAX_PROGRAM_BYTES = 2**31 - 1  # XLA keeps programs as protobuf messages
MAX_ELEMENTS = 1 << 56
MAX_CALLBACKS = 1 << 16

_BYTECODE = b"ML\xefR"
_CALLBACK = re.compile(r"xla_ffi(_partitioned)?_python_[cg]pu_callback")
INSPECT_SHARDING = "InspectSharding"
_CUSTOM_PARTITIONING = "CustomSPMDPartitioning"
_BUFFER_CALLBACK = re.compile(r"xla_buffer_python_[cg]pu_callback.*")
_DTYPES = {
    "i1": "bool",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}


@dataclass
class CallbackSite:
    """What one host callback returns. A TPU's is a chain of sends, then of recvs."""

    results: list[TensorSpec] = field(default_factory=list)
    sent: list[TensorSpec] = field(default_factory=list)
    send_channels: list[int] = field(default_factory=list)
    recv_channels: list[int] = field(default_factory=list)


@dataclass
class Program:
    module: Any
    key: bytes = b""  # equal for programs that differ only in file names and line numbers
    has_effects: bool = False
    has_control_flow: bool = False  # so its inputs decide how long it runs
    callbacks: list[CallbackSite | None] = field(default_factory=list)  # None: optimized away
    partitioner_calls: list[Any] = field(default_factory=list)

    def check_devices(self, count: int) -> None:
        """XLA aborts the process when it loads a program onto another number of devices."""
        attributes = self.module.operation.attributes
        names = [
            name for name in ("mhlo.num_replicas", "mhlo.num_partitions") if name in attributes
        ]
        wanted = math.prod(attributes[name].value for name in names)
        if wanted not in (1, count):
            raise InvalidArgument(f"the program is for {wanted} devices, but was given {count}")


def read_program(code: bytes, format: int = Compile.FORMAT_MLIR) -> Program:
    try:
        program = Program(_parse(code, format))
        digest = hashlib.sha256()
        checked_types: set[Any] = set()
        chains: dict[Any, CallbackSite] = {}

        def visit(operation: Any) -> Any:
            # Names of scopes show in profiles and in the compiled text, so they count.
            location = operation.location
            while _is_scope(location):
                digest.update(location.name_str.encode() + b"\0")
                location = location.child_loc
            for result in operation.results:
                if (type := result.type) not in checked_types:
                    _check_size(type)
                    checked_types.add(type)
            if operation.name == "stablehlo.custom_call":
                _inspect_custom_call(operation, program)
            elif operation.name in ("stablehlo.while", "stablehlo.case", "stablehlo.if"):
                program.has_control_flow = True
            elif operation.name in ("stablehlo.send", "stablehlo.recv"):
                _inspect_host_transfer(operation, program, chains)
            return ir.WalkResult.ADVANCE

        _walk(program.module, visit)
        digest.update(_without_locations(program.module))
    except Exception as error:
        raise translate(error) from None
    program.key = digest.digest()
    return program


def _parse(code: bytes, format: int) -> Any:
    context = mlir.make_ir_context()
    try:
        if format == Compile.FORMAT_HLO:
            code = _jax.mlir.hlo_to_stablehlo(code)
        if code.startswith(_BYTECODE):
            return _jax.mlir.deserialize_portable_artifact(code, context=context)
        return ir.Module.parse(code, context=context)
    except Exception as error:
        raise InvalidArgument(f"the program is not StableHLO that can be read: {error}") from None


def _walk(module: Any, visit: Any) -> None:
    """MLIR's walk turns an exception into plain text, so carry it around the walk."""
    raised = []

    def guarded(operation: Any) -> Any:
        try:
            return visit(operation)
        except Exception as error:
            raised.append(error)
            return ir.WalkResult.INTERRUPT

    module.operation.walk(guarded)
    if raised:
        raise raised[0]


def _check_size(type: Any) -> None:
    """XLA aborts the process when a size in bytes overflows."""
    if isinstance(type, ir.RankedTensorType) and type.has_static_shape:
        lengths = list(type.shape)
        if math.prod(filter(None, lengths)) > MAX_ELEMENTS:
            raise ResourceExhausted(f"the program makes a {type}, which no device could hold")


def _is_scope(location: Any) -> bool:
    """A name over a file position is a stack frame's function, not a scope."""
    if not hasattr(ir, "NameLoc"):  # early in jaxlib 0.10
        return bool(location.is_a_name() and not location.child_loc.is_a_file())
    is_name = isinstance(location, ir.NameLoc)
    return is_name and not isinstance(location.child_loc, ir.FileLineColLoc)


def _without_locations(module: Any) -> bytes:
    with module.context:
        copy = module.operation.clone()
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(copy.operation)
    output = io.BytesIO()
    copy.operation.write_bytecode(output)
    return output.getvalue()


def _inspect_custom_call(operation: Any, program: Program) -> None:
    attributes = operation.attributes
    target = attributes["call_target_name"].value
    if _BUFFER_CALLBACK.fullmatch(target):
        raise Unimplemented(
            "buffer_callback needs pointers to device memory, which is in the server's process; "
            "use pure_callback or io_callback"
        )
    if target.startswith("mosaic_gpu"):
        # Importing it tells the kernel compiler where its runtime library is.
        importlib.import_module("jax.experimental.mosaic.gpu")
    if target in (INSPECT_SHARDING, _CUSTOM_PARTITIONING):
        program.partitioner_calls.append(operation)
    if "has_side_effect" in attributes and attributes["has_side_effect"].value:
        program.has_effects = True
    if _CALLBACK.fullmatch(target):
        index = _callback_index(attributes)
        site = CallbackSite([_spec(result.type) for result in operation.results])
        program.callbacks += [None] * (index + 1 - len(program.callbacks))
        # XLA copies whatever a callback returns into buffers of these sizes, unchecked.
        if program.callbacks[index] not in (None, site):
            raise InvalidArgument(f"host callback {index} is called with two kinds of result")
        program.callbacks[index] = site


def _inspect_host_transfer(
    operation: Any, program: Program, chains: dict[Any, CallbackSite]
) -> None:
    """`chains` maps each token that a transfer made to the callback that it belongs to."""
    attributes = operation.attributes
    if "is_host_transfer" not in attributes or not attributes["is_host_transfer"].value:
        return
    program.has_effects = True
    channel = stablehlo.ChannelHandle(attributes["channel_handle"]).handle
    *operands, token = operation.operands
    *results, next_token = operation.results
    site = chains.get(token)
    if operation.name == "stablehlo.send":
        if site is None or site.recv_channels:
            program.callbacks.append(site := CallbackSite())
        site.sent += [_spec(operand.type) for operand in operands]
        site.send_channels.append(channel)
    elif site is not None:
        site.results += [_spec(result.type) for result in results]
        site.recv_channels.append(channel)
    if site is None or len(operands) + len(results) != 1:
        raise Unimplemented("a host transfer carries one array, and a recv must follow a send")
    chains[next_token] = site


def _callback_index(attributes: Any) -> int:
    configs = [
        attributes[name]
        for name in ("mhlo.backend_config", "backend_config")
        if name in attributes and str(attributes[name]) != '""'
    ]
    if len(configs) == 1 and isinstance(configs[0], ir.DictAttr) and "index" in configs[0]:
        index = configs[0]["index"].value
        if isinstance(index, int) and 0 <= index < MAX_CALLBACKS:
            return index
    raise InvalidArgument(f"a host callback needs one `index` attribute below {MAX_CALLBACKS}")


def _spec(type: Any) -> TensorSpec:
    if str(type) == "!stablehlo.token":
        return TensorSpec((), dtypes.TOKEN)
    if not isinstance(type, ir.RankedTensorType):
        raise InvalidArgument(f"a host callback cannot return {type}")
    element = str(type.element_type)
    name = _DTYPES.get(element) or re.sub(
        r"(ui|i|f)([0-9]+)(E.*)?",
        lambda match: (
            {"ui": "uint", "i": "int", "f": "float"}[match[1]]
            + match[2]
            + (f"_{match[3].lower()}" if match[3] else "")
        ),
        element,
    )
    return TensorSpec(type.shape, name)
