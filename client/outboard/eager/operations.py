"""Operations: an op with its attributes, a function or a gradient, encoded once."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from outboard.eager.remote_session import Resource
from outboard.eager.shape_cache import new_uid
from outboard.eager.signatures import Signature
from outboard_proto import attributes, dtypes
from outboard_proto.dtypes import DType
from outboard_proto.errors import InvalidArgument
from outboard_proto.v1 import operations_pb2
from outboard_proto.v1.ops_pb2 import FindConnected, OpCommand, Run
from outboard_proto.v1.outboard_pb2 import Command

if TYPE_CHECKING:
    from outboard.eager.devices import CustomDevice
    from outboard.eager.session import Session
    from outboard.eager.tensors import Tensor

MAX_ATTRIBUTE_BYTES = 128 << 10
"""So that a full batch of commands fits a frame."""
_MAX_OUTPUTS = 4096
_MAX_GRADIENTS = 256


class Operation:
    """What a custom device is asked to do: `name` with `attributes`."""

    def __init__(
        self,
        session: Session,
        name: str,
        message: operations_pb2.Operation,
        *,
        attributes: Mapping[str, Any] | None = None,
        follows_specs: bool = True,
        has_effects: bool = False,
        resource: Resource | None = None,
    ) -> None:
        self.session = session
        self.name = name
        self.attributes = attributes or {}
        self.message = message
        self.output_count = message.output_count
        self.follows_specs = follows_specs
        """Whether its inputs' shapes alone decide its outputs'."""
        self.has_effects = has_effects
        self.uid = new_uid()
        self.positions: Sequence[int] = ()
        """Of a gradient: the inputs of the forward operation that its outputs belong to."""
        self._resource = resource  # of the function or variable that the message names
        self._commands: dict[int, bytes] = {}
        self._gradients: dict[Hashable, Operation] = {}

    def __repr__(self) -> str:
        return f"<outboard.Operation {self.name} {dict(self.attributes)}>"

    def run(
        self, inputs: Sequence[Tensor], device: int | CustomDevice | None = None
    ) -> list[Tensor]:
        """Run it now, unseen by tapes and traces."""
        return self.session._run_eagerly(self, inputs, device)

    def command(self, device_id: int) -> Command:
        """A new Run, which lacks its id and its inputs."""
        if (encoded := self._commands.get(device_id)) is None:
            command = Command(op=OpCommand(run=Run(operation=self.message)))
            command.op.run.operation.device = device_id
            encoded = self._commands[device_id] = command.SerializeToString()
        return Command.FromString(encoded)

    def gradient(
        self, input_dtypes: tuple[DType, ...], outputs: tuple[int, ...], inputs: tuple[int, ...]
    ) -> Operation:
        """The gradient for those of `inputs` that are connected. Asks the server the first time."""
        key = input_dtypes, outputs, inputs
        if (found := self._gradients.get(key)) is None:
            request = operations_pb2.Gradient(forward=self.message, outputs=outputs, inputs=inputs)
            question = FindConnected(gradient=request, dtypes=map(dtypes.to_wire, input_dtypes))
            request.inputs[:] = self.session._remote.ask(find_connected=question).positions
            found = Operation(
                self.session,
                f"{self.name}Grad",
                operations_pb2.Operation(gradient=request, output_count=len(request.inputs)),
                follows_specs=self.follows_specs,
                resource=self._resource,
            )
            found.positions = request.inputs[:]
            if len(self._gradients) >= _MAX_GRADIENTS:
                self._gradients.clear()
            self._gradients[key] = found
        return found


def bind(
    session: Session, signature: Signature, given: Mapping[str, Any], input_count: int
) -> Operation:
    """Encode an op. The server judges its attributes; only what cannot be sent is refused here."""
    name, encoded = signature.name, {}
    for key, value in given.items():
        declared = signature.attributes.get(key)
        form = (declared.kind, declared.is_list) if declared else ()
        try:
            encoded[key] = attributes.to_wire(value, *form)
        except InvalidArgument as error:
            valid = ", ".join(map(str, signature.attributes.values())) or "none"
            raise InvalidArgument(
                f"{name}: attribute {key}: {error}; valid attributes: {valid}"
            ) from None
    message = operations_pb2.Operation(op=operations_pb2.Op(name=name, attributes=encoded))
    if (size := message.ByteSize()) > MAX_ATTRIBUTE_BYTES:
        raise InvalidArgument(
            f"{name}: attributes take at most {MAX_ATTRIBUTE_BYTES} bytes, but these take {size}"
        )
    count = signature.count_outputs(given, input_count)
    if count is None or not 0 <= count <= _MAX_OUTPUTS:
        explain_refusal(session, message, input_count)
    message.output_count = count or 0
    static = [entry.name for entry in signature.inputs if entry.is_static]
    absent = sum(key not in given for key in static)
    fixed = len(signature.inputs) - len(static)
    has_list = any(entry.is_list for entry in signature.inputs)
    return Operation(
        session,
        name,
        message,
        attributes=dict(given),
        follows_specs=not absent or (not has_list and input_count <= fixed),
        has_effects=signature.stateful or not count,
    )


def explain_refusal(session: Session, message: operations_pb2.Operation, input_count: int) -> None:
    """Raise the server's own error for an op that is too wrong to have outputs that could fail."""
    question = FindConnected(
        gradient=operations_pb2.Gradient(forward=message),
        dtypes=[dtypes.to_wire(np.dtype(np.float32))] * input_count,
    )
    session._remote.ask(find_connected=question)


def freeze(value: Any) -> Hashable:
    """A key that is equal only for values that are encoded alike."""
    kind = type(value)
    if kind is list or kind is tuple:
        return tuple(map(freeze, value))
    if kind is int or kind is str or value is None:
        return value  # type: ignore[no-any-return]
    if kind is bool or kind is float:
        return "number", repr(value)
    if isinstance(value, np.ndarray | np.generic):
        return kind.__name__, value.dtype, value.shape, value.tobytes()
    if isinstance(value, np.dtype | type):
        return "dtype", value
    return object()
