from outboard_proto.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Upload(_message.Message):
    __slots__ = ("spec", "memory")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    spec: _tensor_pb2.TensorSpec
    memory: int
    def __init__(self, spec: _Optional[_Union[_tensor_pb2.TensorSpec, _Mapping]] = ..., memory: _Optional[int] = ...) -> None: ...

class Declare(_message.Message):
    __slots__ = ("spec", "memory")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    spec: _tensor_pb2.TensorSpec
    memory: int
    def __init__(self, spec: _Optional[_Union[_tensor_pb2.TensorSpec, _Mapping]] = ..., memory: _Optional[int] = ...) -> None: ...

class Attach(_message.Message):
    __slots__ = ("tensor", "spec")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    spec: _tensor_pb2.TensorSpec
    def __init__(self, tensor: _Optional[int] = ..., spec: _Optional[_Union[_tensor_pb2.TensorSpec, _Mapping]] = ...) -> None: ...

class Fail(_message.Message):
    __slots__ = ("failure",)
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    failure: _tensor_pb2.Failure
    def __init__(self, failure: _Optional[_Union[_tensor_pb2.Failure, _Mapping]] = ...) -> None: ...

class Copy(_message.Message):
    __slots__ = ("tensor", "memory")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    memory: int
    def __init__(self, tensor: _Optional[int] = ..., memory: _Optional[int] = ...) -> None: ...

class Fetch(_message.Message):
    __slots__ = ("tensor",)
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    def __init__(self, tensor: _Optional[int] = ...) -> None: ...

class Wait(_message.Message):
    __slots__ = ("tensor",)
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    def __init__(self, tensor: _Optional[int] = ...) -> None: ...
