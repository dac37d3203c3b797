"""StableHLO programs, compiled by the server and run on a session's tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from outboard.eager import dispatch, exports, trees
from outboard.eager.context import context
from outboard.eager.remote_session import Resource
from outboard.eager.shape_cache import aval_of
from outboard.eager.tensors import RemoteTensor, Tensor
from outboard_proto.errors import InvalidArgument, Unimplemented
from outboard_proto.formats import xla_pb2
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.outboard_pb2 import Command
from outboard_proto.v1.programs_pb2 import Compile, Execute

if TYPE_CHECKING:
    from outboard.eager.session import Session


class Program:
    """Call it with a value for each input. It returns a list, and consumes no input."""

    def __init__(self, session: Session, source: Any, device: int) -> None:
        self._session = session
        self.device = device
        code, export = _read(source)
        self._leading = [] if export is None else self._check(export)
        self._resource = Resource(session._remote)
        options = xla_pb2.CompileOptions()
        build = options.executable_build_options
        build.num_replicas = build.num_partitions = 1
        build.device_assignment.replica_count = build.device_assignment.computation_count = 1
        build.device_assignment.computation_devices.add(replica_device_ids=[device])
        command = Command(
            id=self._resource.id, compile=Compile(options=options.SerializeToString())
        )
        compiled = session._stream.request(command, [np.frombuffer(code, np.uint8)])[0].compiled
        if compiled.callback_count:
            raise Unimplemented("a program with host callbacks runs only through the JAX plugin")
        self.name = compiled.name
        parameters = compiled.parameters[len(self._leading) :]
        self.input_specs = list(map(TensorSpec.from_wire, parameters))
        """Of the inputs that it uses."""
        self.output_specs = [TensorSpec.from_wire(output.spec) for output in compiled.outputs]
        self._avals = list(map(aval_of, self.output_specs))
        self._donated = compiled.donated[:]
        copies = sum(TensorSpec.from_wire(compiled.parameters[i]).nbytes for i in self._donated)
        self._cost = compiled.bytes_added + copies, compiled.bytes_at_peak - compiled.bytes_added
        self._input_count = export.input_count if export else len(parameters)
        self._kept = export.kept if export else range(len(parameters))
        if len(self._kept) != len(parameters) or any(i >= self._input_count for i in self._kept):
            raise InvalidArgument("the artifact's list of inputs does not match its module")

    def _check(self, export: exports.Export) -> list[Tensor]:
        """Return the arguments that come before the user's."""
        platform, platforms = self._session.platform, list(export.platforms)
        if platform not in platforms:
            raise InvalidArgument(
                f"the artifact is for {platforms}, but the server runs {platform}; export it "
                f"with platforms=[{platform!r}]"
            )
        if export.device_count > 1 or export.has_ordered_effects:
            raise Unimplemented("an artifact for several devices or with effects needs the plugin")
        if len(platforms) > 1:
            return [self._session.tensor(np.int32(platforms.index(platform)), device=self.device)]
        if export.uses_global_constants:
            raise Unimplemented("the artifact has symbolic shapes; export it for concrete ones")
        return []

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, x)) for x in (self.input_specs, self.output_specs))
        return f"<outboard.Program {self.name}({inputs}) -> ({outputs})>"

    def __call__(self, *arguments: Any) -> list[Tensor]:
        session, device = self._session, self.device
        if context.trace_of(session):
            raise Unimplemented("a compiled program cannot be called inside a traced function")
        given = _flatten(arguments)
        if len(given) != self._input_count:
            raise InvalidArgument(f"{self!r} takes {self._input_count} inputs, not {len(given)}")
        inputs = self._leading + [
            session._as_tensor(given[position], spec.dtype, device).to(device)
            for position, spec in zip(self._kept, self.input_specs, strict=True)
        ]
        ids = [x._id for x in inputs if isinstance(x, RemoteTensor) and x._session is session]
        if len(ids) < len(inputs):
            raise dispatch.foreign(self.name)
        session._remote.spend(device, *self._cost)
        first = session._stream.new_ids(len(self._avals) or 1)
        outputs: list[Tensor] = [
            RemoteTensor(session, id, device, aval) for id, aval in enumerate(self._avals, first)
        ]
        request = Execute(executable=self._resource.id, inputs=ids, keep=self._donated)
        session._stream.send(Command(id=first, execute=request))
        for tape in context.tapes:
            tape._record(inputs, outputs, _no_gradient)
        return outputs


def _no_gradient(cotangents: Mapping[int, Tensor], wanted: Sequence[int]) -> NoReturn:
    raise Unimplemented("a compiled program has no gradient; export its vjp, or use StopGradient")


def _is_nest(value: Any) -> bool:
    """Whether it holds inputs, unlike a list of numbers, which is one."""
    if isinstance(value, list | tuple):
        return any(not isinstance(leaf, int | float | complex) for leaf in trees.leaves(value))
    return value is None or isinstance(value, dict)


def _flatten(nest: Any) -> Sequence[Any]:
    """Like JAX, which numbered the inputs, take a dict's values in the order of its keys."""
    branches = [nest[key] for key in sorted(nest)] if isinstance(nest, dict) else nest or ()
    return [leaf for each in branches for leaf in (_flatten(each) if _is_nest(each) else [each])]


def _read(source: Any) -> tuple[bytes, exports.Export | None]:
    if isinstance(source, str):
        return source.encode(errors="replace"), None
    if isinstance(source, bytes | bytearray | memoryview):
        if not exports.is_serialized(data := bytes(source)):
            return data, None
        export = exports.from_bytes(data)
    elif hasattr(source, "mlir_module_serialized"):
        export = exports.from_object(source)
    else:
        raise InvalidArgument(
            "a program is StableHLO text, a portable artifact or a jax.export artifact, "
            f"not a {type(source).__name__}"
        )
    return export.module, export
