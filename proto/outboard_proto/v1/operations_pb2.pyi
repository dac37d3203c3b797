from outboard_proto.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Operation(_message.Message):
    __slots__ = ("op", "function", "gradient", "access", "device", "output_count", "record")
    OP_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_FIELD_NUMBER: _ClassVar[int]
    ACCESS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_COUNT_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    op: Op
    function: int
    gradient: Gradient
    access: Access
    device: int
    output_count: int
    record: bool
    def __init__(self, op: _Optional[_Union[Op, _Mapping]] = ..., function: _Optional[int] = ..., gradient: _Optional[_Union[Gradient, _Mapping]] = ..., access: _Optional[_Union[Access, _Mapping]] = ..., device: _Optional[int] = ..., output_count: _Optional[int] = ..., record: _Optional[bool] = ...) -> None: ...

class Op(_message.Message):
    __slots__ = ("name", "attributes")
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: AttributeValue
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[AttributeValue, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    attributes: _containers.MessageMap[str, AttributeValue]
    def __init__(self, name: _Optional[str] = ..., attributes: _Optional[_Mapping[str, AttributeValue]] = ...) -> None: ...

class AttributeValue(_message.Message):
    __slots__ = ("integer", "real", "flag", "text", "dtype", "shape", "tensor", "list")
    class Tensor(_message.Message):
        __slots__ = ("spec", "data")
        SPEC_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        spec: _tensor_pb2.TensorSpec
        data: bytes
        def __init__(self, spec: _Optional[_Union[_tensor_pb2.TensorSpec, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...
    class List(_message.Message):
        __slots__ = ("items",)
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedCompositeFieldContainer[AttributeValue]
        def __init__(self, items: _Optional[_Iterable[_Union[AttributeValue, _Mapping]]] = ...) -> None: ...
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    FLAG_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    integer: int
    real: float
    flag: bool
    text: str
    dtype: _tensor_pb2.DType
    shape: _tensor_pb2.Shape
    tensor: AttributeValue.Tensor
    list: AttributeValue.List
    def __init__(self, integer: _Optional[int] = ..., real: _Optional[float] = ..., flag: _Optional[bool] = ..., text: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., shape: _Optional[_Union[_tensor_pb2.Shape, _Mapping]] = ..., tensor: _Optional[_Union[AttributeValue.Tensor, _Mapping]] = ..., list: _Optional[_Union[AttributeValue.List, _Mapping]] = ...) -> None: ...

class Gradient(_message.Message):
    __slots__ = ("forward", "outputs", "inputs")
    FORWARD_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    forward: Operation
    outputs: _containers.RepeatedScalarFieldContainer[int]
    inputs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, forward: _Optional[_Union[Operation, _Mapping]] = ..., outputs: _Optional[_Iterable[int]] = ..., inputs: _Optional[_Iterable[int]] = ...) -> None: ...

class Access(_message.Message):
    __slots__ = ("variable", "action")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ACTION_READ: _ClassVar[Access.Action]
        ACTION_ASSIGN: _ClassVar[Access.Action]
        ACTION_ASSIGN_ADD: _ClassVar[Access.Action]
        ACTION_ASSIGN_SUB: _ClassVar[Access.Action]
        ACTION_DELETE: _ClassVar[Access.Action]
    ACTION_READ: Access.Action
    ACTION_ASSIGN: Access.Action
    ACTION_ASSIGN_ADD: Access.Action
    ACTION_ASSIGN_SUB: Access.Action
    ACTION_DELETE: Access.Action
    VARIABLE_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    variable: int
    action: Access.Action
    def __init__(self, variable: _Optional[int] = ..., action: _Optional[_Union[Access.Action, str]] = ...) -> None: ...

class OpSignature(_message.Message):
    __slots__ = ("name", "family", "summary", "inputs", "attributes", "outputs", "count_attribute", "count_input", "stateful")
    class Input(_message.Message):
        __slots__ = ("name", "dtypes", "group", "is_list", "min_length", "is_static")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DTYPES_FIELD_NUMBER: _ClassVar[int]
        GROUP_FIELD_NUMBER: _ClassVar[int]
        IS_LIST_FIELD_NUMBER: _ClassVar[int]
        MIN_LENGTH_FIELD_NUMBER: _ClassVar[int]
        IS_STATIC_FIELD_NUMBER: _ClassVar[int]
        name: str
        dtypes: _containers.RepeatedScalarFieldContainer[_tensor_pb2.DType]
        group: str
        is_list: bool
        min_length: int
        is_static: bool
        def __init__(self, name: _Optional[str] = ..., dtypes: _Optional[_Iterable[_Union[_tensor_pb2.DType, str]]] = ..., group: _Optional[str] = ..., is_list: _Optional[bool] = ..., min_length: _Optional[int] = ..., is_static: _Optional[bool] = ...) -> None: ...
    class Attribute(_message.Message):
        __slots__ = ("name", "kind", "is_list", "required", "default_value", "allowed")
        NAME_FIELD_NUMBER: _ClassVar[int]
        KIND_FIELD_NUMBER: _ClassVar[int]
        IS_LIST_FIELD_NUMBER: _ClassVar[int]
        REQUIRED_FIELD_NUMBER: _ClassVar[int]
        DEFAULT_VALUE_FIELD_NUMBER: _ClassVar[int]
        ALLOWED_FIELD_NUMBER: _ClassVar[int]
        name: str
        kind: str
        is_list: bool
        required: bool
        default_value: AttributeValue
        allowed: _containers.RepeatedCompositeFieldContainer[AttributeValue]
        def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., is_list: _Optional[bool] = ..., required: _Optional[bool] = ..., default_value: _Optional[_Union[AttributeValue, _Mapping]] = ..., allowed: _Optional[_Iterable[_Union[AttributeValue, _Mapping]]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    COUNT_ATTRIBUTE_FIELD_NUMBER: _ClassVar[int]
    COUNT_INPUT_FIELD_NUMBER: _ClassVar[int]
    STATEFUL_FIELD_NUMBER: _ClassVar[int]
    name: str
    family: str
    summary: str
    inputs: _containers.RepeatedCompositeFieldContainer[OpSignature.Input]
    attributes: _containers.RepeatedCompositeFieldContainer[OpSignature.Attribute]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    count_attribute: str
    count_input: str
    stateful: bool
    def __init__(self, name: _Optional[str] = ..., family: _Optional[str] = ..., summary: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[OpSignature.Input, _Mapping]]] = ..., attributes: _Optional[_Iterable[_Union[OpSignature.Attribute, _Mapping]]] = ..., outputs: _Optional[_Iterable[str]] = ..., count_attribute: _Optional[str] = ..., count_input: _Optional[str] = ..., stateful: _Optional[bool] = ...) -> None: ...
