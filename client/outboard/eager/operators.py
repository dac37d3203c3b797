"""Python's operators and conversions, for tensors and for variables."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from outboard.eager import indexing
from outboard_proto import shapes
from outboard_proto.dtypes import DType
from outboard_proto.errors import InvalidArgument
from outboard_proto.framing import Array
from outboard_proto.shapes import PartialShape, TensorSpec

if TYPE_CHECKING:
    from outboard.eager.session import Session
    from outboard.eager.tensors import Tensor

Binary = Callable[["Operators", Any], "Tensor"]
_DLPACK_CPU = 1


def _pair(name: str, for_bools: str = "") -> tuple[Binary, Binary]:
    """An operator, and its reflection."""

    def choose(x: Operators) -> str:
        return for_bools if x._dtype_kind() == "b" else name

    def forward(x: Operators, y: Any) -> Tensor:
        return x._session._binary(choose(x) if for_bools else name, x, y)

    def reflected(x: Operators, y: Any) -> Tensor:
        return x._session._binary(choose(x) if for_bools else name, y, x)

    return forward, reflected


class Operators:
    __slots__ = ()
    __array_priority__ = 100  # so that NumPy leaves `array + tensor` to the tensor

    _session: Session

    @property
    def shape(self) -> PartialShape:
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    def numpy(self) -> Array:
        raise NotImplementedError

    def _hint(self) -> TensorSpec | None:
        """What is known without waiting for the value. None if it has failed."""
        raise NotImplementedError

    def _dtype_kind(self) -> str:
        return spec.dtype.kind if (spec := self._hint()) else ""

    def _op(self, name: str, *others: Any, **attributes: Any) -> Tensor:
        result: Tensor = self._session.run(name, self, *others, **attributes)
        return result

    __add__, __radd__ = _pair("AddV2")
    __sub__, __rsub__ = _pair("Sub")
    __mul__, __rmul__ = _pair("Mul")
    __floordiv__, __rfloordiv__ = _pair("FloorDiv")
    __mod__, __rmod__ = _pair("FloorMod")
    __pow__, __rpow__ = _pair("Pow")
    __lshift__, __rlshift__ = _pair("LeftShift")
    __rshift__, __rrshift__ = _pair("RightShift")
    __and__, __rand__ = _pair("BitwiseAnd", "LogicalAnd")
    __or__, __ror__ = _pair("BitwiseOr", "LogicalOr")
    __xor__, __rxor__ = _pair("BitwiseXor", "NotEqual")
    __lt__ = _pair("Less")[0]
    __le__ = _pair("LessEqual")[0]
    __gt__ = _pair("Greater")[0]
    __ge__ = _pair("GreaterEqual")[0]
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return self._session._binary("Equal", self, other) if _is_data(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return self._session._binary("NotEqual", self, other) if _is_data(other) else NotImplemented

    def __truediv__(self, other: Any) -> Tensor:
        return self._divide(self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return self._divide(other, self)

    def _divide(self, x: Any, y: Any) -> Tensor:
        if self._dtype_kind() in ("i", "u"):
            wide = np.float32 if self.dtype.itemsize <= 2 else np.float64
            x, y = (each.astype(wide) if hasattr(each, "astype") else each for each in (x, y))
        return self._session._binary("RealDiv", x, y)

    def __matmul__(self, other: Any) -> Tensor:
        return self._multiply_matrices(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return self._multiply_matrices(other, self)

    def _multiply_matrices(self, a: Any, b: Any) -> Tensor:
        ranks = _rank(a), _rank(b)
        if 1 in ranks and 0 not in ranks:
            equation = {(True, True): "i,i->", (True, False): "i,...ij->...j"}.get(
                (ranks[0] == 1, ranks[1] == 1), "...i,i->..."
            )
            result: Tensor = self._session.run("Einsum", [a, b], equation=equation)
            return result
        return self._session._binary("MatMul" if ranks == (2, 2) else "BatchMatMulV2", a, b)

    def __neg__(self) -> Tensor:
        return self._op("Neg")

    def __pos__(self) -> Tensor:
        return self._op("Identity")

    def __abs__(self) -> Tensor:
        return self._op("ComplexAbs" if self._dtype_kind() == "c" else "Abs")

    def __invert__(self) -> Tensor:
        return self._op("LogicalNot" if self._dtype_kind() == "b" else "Invert")

    def __getitem__(self, index: Any) -> Tensor:
        return indexing.take(self._session, self._session._as_tensor(self), index)

    def __len__(self) -> int:
        shape = self.shape
        if not shape or shape[0] is None:
            raise TypeError(f"a tensor of shape {shapes.describe(shape)} has no len()")
        return shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    @property
    def T(self) -> Tensor:
        return self._op("Transpose")

    def astype(self, dtype: Any) -> Tensor:
        return self._op("Cast", DstT=dtype)

    def reshape(self, *shape: Any) -> Tensor:
        is_whole = len(shape) == 1 and not isinstance(shape[0], int | np.integer)
        return self._op("Reshape", shape=shape[0] if is_whole else shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor is on the server, so its array is always a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        if copy is False:
            raise BufferError("a tensor is on the server, so it is always exported as a copy")
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0

    def item(self) -> Any:
        if shapes.is_known(shape := self.shape) and set(shape) - {1}:
            raise InvalidArgument(
                f"a tensor of shape {shapes.describe(shape)} is not one number; reduce it first"
            )
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)


def _is_data(value: object) -> bool:
    return isinstance(
        value, Operators | int | float | complex | list | tuple | np.ndarray | np.generic
    )


def _rank(value: Any) -> int | None:
    if not isinstance(value, Operators):
        return np.ndim(value)
    spec = value._hint()
    return None if spec is None or spec.shape is None else len(spec.shape)
