from outboard_proto.v1 import programs_pb2 as _programs_pb2
from outboard_proto.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Request(_message.Message):
    __slots__ = ("setup", "read", "read_body", "build", "forget", "answer", "failure")
    SETUP_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    READ_BODY_FIELD_NUMBER: _ClassVar[int]
    BUILD_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    setup: Setup
    read: Read
    read_body: Read
    build: bool
    forget: bool
    answer: _programs_pb2.Partitioned
    failure: _tensor_pb2.Failure
    def __init__(self, setup: _Optional[_Union[Setup, _Mapping]] = ..., read: _Optional[_Union[Read, _Mapping]] = ..., read_body: _Optional[_Union[Read, _Mapping]] = ..., build: _Optional[bool] = ..., forget: _Optional[bool] = ..., answer: _Optional[_Union[_programs_pb2.Partitioned, _Mapping]] = ..., failure: _Optional[_Union[_tensor_pb2.Failure, _Mapping]] = ...) -> None: ...

class Setup(_message.Message):
    __slots__ = ("environment", "cpu_devices", "ffi")
    class EnvironmentEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    CPU_DEVICES_FIELD_NUMBER: _ClassVar[int]
    FFI_FIELD_NUMBER: _ClassVar[int]
    environment: _containers.ScalarMap[str, bytes]
    cpu_devices: int
    ffi: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, environment: _Optional[_Mapping[str, bytes]] = ..., cpu_devices: _Optional[int] = ..., ffi: _Optional[_Iterable[str]] = ...) -> None: ...

class Read(_message.Message):
    __slots__ = ("format", "platform", "targets", "options", "device_ids", "replica_count", "partition_count")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    PLATFORM_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_IDS_FIELD_NUMBER: _ClassVar[int]
    REPLICA_COUNT_FIELD_NUMBER: _ClassVar[int]
    PARTITION_COUNT_FIELD_NUMBER: _ClassVar[int]
    format: _programs_pb2.Compile.Format
    platform: str
    targets: _containers.RepeatedScalarFieldContainer[str]
    options: bytes
    device_ids: _containers.RepeatedScalarFieldContainer[int]
    replica_count: int
    partition_count: int
    def __init__(self, format: _Optional[_Union[_programs_pb2.Compile.Format, str]] = ..., platform: _Optional[str] = ..., targets: _Optional[_Iterable[str]] = ..., options: _Optional[bytes] = ..., device_ids: _Optional[_Iterable[int]] = ..., replica_count: _Optional[int] = ..., partition_count: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("failure", "facts", "question", "built", "not_portable")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    FACTS_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    BUILT_FIELD_NUMBER: _ClassVar[int]
    NOT_PORTABLE_FIELD_NUMBER: _ClassVar[int]
    failure: _tensor_pb2.Failure
    facts: Facts
    question: _programs_pb2.Partitioning
    built: Built
    not_portable: str
    def __init__(self, failure: _Optional[_Union[_tensor_pb2.Failure, _Mapping]] = ..., facts: _Optional[_Union[Facts, _Mapping]] = ..., question: _Optional[_Union[_programs_pb2.Partitioning, _Mapping]] = ..., built: _Optional[_Union[Built, _Mapping]] = ..., not_portable: _Optional[str] = ...) -> None: ...

class Facts(_message.Message):
    __slots__ = ("key", "has_control_flow", "has_partitioner_calls", "callbacks", "kernels", "modules", "uses_host_memory")
    class Callback(_message.Message):
        __slots__ = ("is_called", "results", "sent", "send_channels", "recv_channels")
        IS_CALLED_FIELD_NUMBER: _ClassVar[int]
        RESULTS_FIELD_NUMBER: _ClassVar[int]
        SENT_FIELD_NUMBER: _ClassVar[int]
        SEND_CHANNELS_FIELD_NUMBER: _ClassVar[int]
        RECV_CHANNELS_FIELD_NUMBER: _ClassVar[int]
        is_called: bool
        results: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorSpec]
        sent: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorSpec]
        send_channels: _containers.RepeatedScalarFieldContainer[int]
        recv_channels: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, is_called: _Optional[bool] = ..., results: _Optional[_Iterable[_Union[_tensor_pb2.TensorSpec, _Mapping]]] = ..., sent: _Optional[_Iterable[_Union[_tensor_pb2.TensorSpec, _Mapping]]] = ..., send_channels: _Optional[_Iterable[int]] = ..., recv_channels: _Optional[_Iterable[int]] = ...) -> None: ...
    KEY_FIELD_NUMBER: _ClassVar[int]
    HAS_CONTROL_FLOW_FIELD_NUMBER: _ClassVar[int]
    HAS_PARTITIONER_CALLS_FIELD_NUMBER: _ClassVar[int]
    CALLBACKS_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    MODULES_FIELD_NUMBER: _ClassVar[int]
    USES_HOST_MEMORY_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    has_control_flow: bool
    has_partitioner_calls: bool
    callbacks: _containers.RepeatedCompositeFieldContainer[Facts.Callback]
    kernels: _containers.RepeatedScalarFieldContainer[str]
    modules: _containers.RepeatedScalarFieldContainer[str]
    uses_host_memory: bool
    def __init__(self, key: _Optional[bytes] = ..., has_control_flow: _Optional[bool] = ..., has_partitioner_calls: _Optional[bool] = ..., callbacks: _Optional[_Iterable[_Union[Facts.Callback, _Mapping]]] = ..., kernels: _Optional[_Iterable[str]] = ..., modules: _Optional[_Iterable[str]] = ..., uses_host_memory: _Optional[bool] = ...) -> None: ...

class Built(_message.Message):
    __slots__ = ("description", "source")
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    description: _programs_pb2.Compiled
    source: bytes
    def __init__(self, description: _Optional[_Union[_programs_pb2.Compiled, _Mapping]] = ..., source: _Optional[bytes] = ...) -> None: ...
