from outboard_proto.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Platform(_message.Message):
    __slots__ = ("name", "version", "devices", "memories", "stablehlo_minimum_version", "stablehlo_current_version", "row_major", "layout_suffixes", "library_versions", "libtpu_version", "client_flags")
    class LayoutSuffixesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    class LibraryVersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    MEMORIES_FIELD_NUMBER: _ClassVar[int]
    STABLEHLO_MINIMUM_VERSION_FIELD_NUMBER: _ClassVar[int]
    STABLEHLO_CURRENT_VERSION_FIELD_NUMBER: _ClassVar[int]
    ROW_MAJOR_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_SUFFIXES_FIELD_NUMBER: _ClassVar[int]
    LIBRARY_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    LIBTPU_VERSION_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FLAGS_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    memories: _containers.RepeatedCompositeFieldContainer[Memory]
    stablehlo_minimum_version: str
    stablehlo_current_version: str
    row_major: bool
    layout_suffixes: _containers.ScalarMap[int, str]
    library_versions: _containers.ScalarMap[str, int]
    libtpu_version: str
    client_flags: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., memories: _Optional[_Iterable[_Union[Memory, _Mapping]]] = ..., stablehlo_minimum_version: _Optional[str] = ..., stablehlo_current_version: _Optional[str] = ..., row_major: _Optional[bool] = ..., layout_suffixes: _Optional[_Mapping[int, str]] = ..., library_versions: _Optional[_Mapping[str, int]] = ..., libtpu_version: _Optional[str] = ..., client_flags: _Optional[_Iterable[str]] = ...) -> None: ...

class Device(_message.Message):
    __slots__ = ("id", "kind", "description", "short_name", "attributes")
    ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    SHORT_NAME_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    id: int
    kind: str
    description: str
    short_name: str
    attributes: Properties
    def __init__(self, id: _Optional[int] = ..., kind: _Optional[str] = ..., description: _Optional[str] = ..., short_name: _Optional[str] = ..., attributes: _Optional[_Union[Properties, _Mapping]] = ...) -> None: ...

class Memory(_message.Message):
    __slots__ = ("device_id", "kind")
    DEVICE_ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    device_id: int
    kind: str
    def __init__(self, device_id: _Optional[int] = ..., kind: _Optional[str] = ...) -> None: ...

class Properties(_message.Message):
    __slots__ = ("values",)
    class ValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Property
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Property, _Mapping]] = ...) -> None: ...
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.MessageMap[str, Property]
    def __init__(self, values: _Optional[_Mapping[str, Property]] = ...) -> None: ...

class Property(_message.Message):
    __slots__ = ("text", "integer", "integers", "real", "flag")
    class Integers(_message.Message):
        __slots__ = ("values",)
        VALUES_FIELD_NUMBER: _ClassVar[int]
        values: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, values: _Optional[_Iterable[int]] = ...) -> None: ...
    TEXT_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    INTEGERS_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    FLAG_FIELD_NUMBER: _ClassVar[int]
    text: str
    integer: int
    integers: Property.Integers
    real: float
    flag: bool
    def __init__(self, text: _Optional[str] = ..., integer: _Optional[int] = ..., integers: _Optional[_Union[Property.Integers, _Mapping]] = ..., real: _Optional[float] = ..., flag: _Optional[bool] = ...) -> None: ...

class GetMemoryStats(_message.Message):
    __slots__ = ("device_id",)
    DEVICE_ID_FIELD_NUMBER: _ClassVar[int]
    device_id: int
    def __init__(self, device_id: _Optional[int] = ...) -> None: ...

class GetDefaultLayout(_message.Message):
    __slots__ = ("spec",)
    SPEC_FIELD_NUMBER: _ClassVar[int]
    spec: _tensor_pb2.TensorSpec
    def __init__(self, spec: _Optional[_Union[_tensor_pb2.TensorSpec, _Mapping]] = ...) -> None: ...
