from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[DType]
    DTYPE_BOOL: _ClassVar[DType]
    DTYPE_INT8: _ClassVar[DType]
    DTYPE_INT16: _ClassVar[DType]
    DTYPE_INT32: _ClassVar[DType]
    DTYPE_INT64: _ClassVar[DType]
    DTYPE_UINT8: _ClassVar[DType]
    DTYPE_UINT16: _ClassVar[DType]
    DTYPE_UINT32: _ClassVar[DType]
    DTYPE_UINT64: _ClassVar[DType]
    DTYPE_FLOAT16: _ClassVar[DType]
    DTYPE_FLOAT32: _ClassVar[DType]
    DTYPE_FLOAT64: _ClassVar[DType]
    DTYPE_BFLOAT16: _ClassVar[DType]
    DTYPE_COMPLEX64: _ClassVar[DType]
    DTYPE_COMPLEX128: _ClassVar[DType]
    DTYPE_FLOAT8_E5M2: _ClassVar[DType]
    DTYPE_FLOAT8_E4M3FN: _ClassVar[DType]
    DTYPE_FLOAT8_E4M3B11FNUZ: _ClassVar[DType]
    DTYPE_FLOAT8_E5M2FNUZ: _ClassVar[DType]
    DTYPE_FLOAT8_E4M3FNUZ: _ClassVar[DType]
    DTYPE_INT4: _ClassVar[DType]
    DTYPE_UINT4: _ClassVar[DType]
    DTYPE_TOKEN: _ClassVar[DType]
    DTYPE_INT2: _ClassVar[DType]
    DTYPE_UINT2: _ClassVar[DType]
    DTYPE_FLOAT8_E4M3: _ClassVar[DType]
    DTYPE_FLOAT8_E3M4: _ClassVar[DType]
    DTYPE_FLOAT8_E8M0FNU: _ClassVar[DType]
    DTYPE_FLOAT4_E2M1FN: _ClassVar[DType]
    DTYPE_INT1: _ClassVar[DType]
    DTYPE_UINT1: _ClassVar[DType]
    DTYPE_FLOAT6_E2M3FN: _ClassVar[DType]
    DTYPE_FLOAT6_E3M2FN: _ClassVar[DType]
    DTYPE_FLOAT8_E5M3FNU: _ClassVar[DType]
DTYPE_UNSPECIFIED: DType
DTYPE_BOOL: DType
DTYPE_INT8: DType
DTYPE_INT16: DType
DTYPE_INT32: DType
DTYPE_INT64: DType
DTYPE_UINT8: DType
DTYPE_UINT16: DType
DTYPE_UINT32: DType
DTYPE_UINT64: DType
DTYPE_FLOAT16: DType
DTYPE_FLOAT32: DType
DTYPE_FLOAT64: DType
DTYPE_BFLOAT16: DType
DTYPE_COMPLEX64: DType
DTYPE_COMPLEX128: DType
DTYPE_FLOAT8_E5M2: DType
DTYPE_FLOAT8_E4M3FN: DType
DTYPE_FLOAT8_E4M3B11FNUZ: DType
DTYPE_FLOAT8_E5M2FNUZ: DType
DTYPE_FLOAT8_E4M3FNUZ: DType
DTYPE_INT4: DType
DTYPE_UINT4: DType
DTYPE_TOKEN: DType
DTYPE_INT2: DType
DTYPE_UINT2: DType
DTYPE_FLOAT8_E4M3: DType
DTYPE_FLOAT8_E3M4: DType
DTYPE_FLOAT8_E8M0FNU: DType
DTYPE_FLOAT4_E2M1FN: DType
DTYPE_INT1: DType
DTYPE_UINT1: DType
DTYPE_FLOAT6_E2M3FN: DType
DTYPE_FLOAT6_E3M2FN: DType
DTYPE_FLOAT8_E5M3FNU: DType

class Shape(_message.Message):
    __slots__ = ("lengths", "unknown_rank")
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_RANK_FIELD_NUMBER: _ClassVar[int]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    unknown_rank: bool
    def __init__(self, lengths: _Optional[_Iterable[int]] = ..., unknown_rank: _Optional[bool] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("dtype", "shape")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    shape: Shape
    def __init__(self, dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Union[Shape, _Mapping]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("code", "message", "serial", "command")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    serial: int
    command: int
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., serial: _Optional[int] = ..., command: _Optional[int] = ...) -> None: ...
