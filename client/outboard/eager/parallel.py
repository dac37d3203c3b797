"""The parallel device: runs each op on several devices at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from outboard.eager.context import context
from outboard.eager.devices import CustomDevice, CustomTensor
from outboard.eager.operations import Operation
from outboard.eager.tensors import DTYPE, Tensor
from outboard_proto import dtypes, shapes
from outboard_proto.dtypes import DType
from outboard_proto.errors import InvalidArgument
from outboard_proto.framing import Array
from outboard_proto.shapes import PartialShape, TensorSpec
from outboard_proto.v1.ops_pb2 import Describe


class ParallelTensor(CustomTensor):
    __slots__ = ()

    device: ParallelDevice

    def unpack(self) -> list[Tensor]:
        return self.device.unpack(self)

    def _describe(self, need: Describe.Need) -> TensorSpec:
        if need == DTYPE and self._spec is None:
            # Tracing and `@` go by this, and the components know it without waiting.
            known = [each._hint() for each in self.value]
            found = [spec.shape for spec in known if spec is not None]
            is_ranked = len({None if shape is None else len(shape) for shape in found}) == 1
            return TensorSpec(
                _common(found) if is_ranked else None, self.device.dtype_of(self.value)
            )
        return super()._describe(need)


class ParallelDevice(CustomDevice):
    """Its tensors have one component on each of `components`."""

    def __init__(self, components: Sequence[int | CustomDevice]) -> None:
        if not components:
            raise InvalidArgument("a parallel device needs at least one component")
        self.components = tuple(components)

    def pack(self, values: Sequence[Any]) -> ParallelTensor:
        """Make one tensor from a value for each component, which is copied there if need be."""
        self._refuse_tracing()
        if len(values) != len(self.components):
            raise InvalidArgument(
                f"{self.name!r} has {len(self.components)} components, but got {len(values)} values"
            )
        parts = [
            self.session._as_tensor(value, place=place).to(place)
            for value, place in zip(values, self.components, strict=True)
        ]
        found = [dtypes.name(spec.dtype) for part in parts if (spec := part._hint())]
        if len(set(found)) > 1:
            raise InvalidArgument(f"the components need one dtype, but are {', '.join(found)}")
        packed = ParallelTensor(self, parts)

        def backward(cotangents: Mapping[int, Tensor], _: Sequence[int]) -> Mapping[int, Tensor]:
            return dict(enumerate(self.unpack(cotangents[0])))

        for tape in context.tapes:
            tape._record(parts, [packed], backward)
        return packed

    def unpack(self, tensor: Tensor) -> list[Tensor]:
        self._refuse_tracing()
        parts = self._parts("unpack", tensor)
        if context.tapes:
            # New handles, or a tape would take them for the tensors that were packed.
            with context.changed(tapes=(), scope=None):
                parts = [+part for part in parts]

        def backward(cotangents: Mapping[int, Tensor], _: Sequence[int]) -> Mapping[int, Tensor]:
            filled = [
                cotangents[i] if i in cotangents else part._op("ZerosLike", device=part.device)
                for i, part in enumerate(parts)
            ]
            return {0: self.pack(filled)}

        for tape in context.tapes:
            tape._record([tensor], parts, backward)
        return list(parts)

    def execute(self, operation: Operation, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        parts = [self._parts(operation.name, tensor) for tensor in inputs]
        results = [
            operation.run([each[index] for each in parts], place)
            for index, place in enumerate(self.components)
        ]
        return [ParallelTensor(self, list(outputs)) for outputs in zip(*results, strict=True)]

    def constant(self, array: Array) -> Tensor:
        return ParallelTensor(self, [self.session.tensor(array, device=d) for d in self.components])

    def copy_off(self, tensor: CustomTensor) -> Tensor:
        raise InvalidArgument(
            f"a tensor on {self.name!r} has {len(self.components)} values, and is never copied off "
            "implicitly; use unpack()"
        )

    def dtype_of(self, value: Sequence[Tensor]) -> DType:
        healthy = next((part for part in value if part._hint()), value[0])
        return healthy.dtype

    def shape_of(self, value: Sequence[Tensor]) -> PartialShape:
        found = [part.shape for part in value]
        if len({len(shape) for shape in found if shape is not None}) > 1:
            shown = ", ".join(map(shapes.describe, found))
            raise InvalidArgument(f"the components on {self.name!r} differ in rank: {shown}")
        return _common(found)

    def _parts(self, user: str, tensor: Tensor) -> list[Tensor]:
        if not isinstance(tensor, ParallelTensor) or tensor.device is not self:
            raise InvalidArgument(
                f"{user} on {self.name!r} got a tensor from device {tensor.device}, which is never "
                "copied on implicitly; use pack()"
            )
        parts: list[Tensor] = tensor.value
        return parts

    def _refuse_tracing(self) -> None:
        if context.trace_of(self.session):
            raise InvalidArgument("a function runs on each component; pack and unpack outside it")


def _common(found: Sequence[PartialShape]) -> PartialShape:
    ranked = [shape for shape in found if shape is not None]
    if len(ranked) < len(found):
        return None
    return tuple(each[0] if len(set(each)) == 1 else None for each in zip(*ranked, strict=True))
