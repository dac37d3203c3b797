"""Custom devices: objects in this process that receive the ops placed on them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from outboard.eager.tensors import DTYPE, Tensor
from outboard_proto.dtypes import DType
from outboard_proto.errors import Error, FailedPrecondition, InvalidArgument
from outboard_proto.framing import Array
from outboard_proto.shapes import PartialShape, TensorSpec
from outboard_proto.v1.ops_pb2 import Describe

if TYPE_CHECKING:
    from outboard.eager.operations import Operation
    from outboard.eager.session import Session


class CustomDevice(ABC):
    """Subclass it, and pass an instance to `Session.register_device`."""

    name = ""
    _session: Session | None = None

    @property
    def session(self) -> Session:
        if self._session is None:
            raise FailedPrecondition("this custom device is not registered with a session")
        return self._session

    @abstractmethod
    def execute(self, operation: Operation, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run an op, a function or a gradient. Inputs are this device's tensors, or plain ones."""

    @abstractmethod
    def shape_of(self, value: Any) -> PartialShape:
        """The shape of a wrapped value. Called at most once, when somebody asks for it."""

    def wrap(self, value: Any, dtype: Any = None) -> CustomTensor:
        """A tensor on this device that holds any value. With no dtype, `dtype_of` is asked."""
        return CustomTensor(self, value, dtype)

    def dtype_of(self, value: Any) -> DType:
        dtype: DType = value.dtype
        return dtype

    def constant(self, array: Array) -> Tensor:
        """The tensor for a value from the host that is placed here, or meets a tensor that is."""
        return self.session.tensor(array)

    def copy_off(self, tensor: CustomTensor) -> Tensor:
        """The plain tensor for `numpy()`, or for an op that is placed on a real device."""
        raise InvalidArgument(f"a tensor cannot be copied off the custom device {self.name!r}")

    def __repr__(self) -> str:
        return f"<outboard.{type(self).__name__} {self.name!r}>"


class CustomTensor(Tensor):
    __slots__ = ("_dtype", "_spec", "value")

    device: CustomDevice

    def __init__(self, device: CustomDevice, value: Any, dtype: Any = None) -> None:
        self._session = device.session
        self.device = device
        self.value = value
        self._dtype = dtype
        self._spec: TensorSpec | None = None

    def _describe(self, need: Describe.Need) -> TensorSpec:
        if self._spec is None:
            if self._dtype is None:
                self._dtype = self.device.dtype_of(self.value)
            if need == DTYPE:
                return TensorSpec(None, self._dtype)
            self._spec = TensorSpec(self.device.shape_of(self.value), self._dtype)
        return self._spec

    def numpy(self) -> Array:
        return self.device.copy_off(self).numpy()

    def __repr__(self) -> str:
        try:
            what = str(self.spec)
        except Error as error:
            what = f"failed with {error!r},"
        return f"<outboard.Tensor {what} on device {self.device.name!r}>"
