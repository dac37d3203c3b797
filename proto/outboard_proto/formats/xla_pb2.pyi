from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CompileOptions(_message.Message):
    __slots__ = ("parameter_is_tupled_arguments", "executable_build_options", "compile_portable_executable", "env_option_overrides", "allow_in_place_mlir_modification")
    class EnvOptionOverridesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: OptionOverride
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[OptionOverride, _Mapping]] = ...) -> None: ...
    PARAMETER_IS_TUPLED_ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    EXECUTABLE_BUILD_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    COMPILE_PORTABLE_EXECUTABLE_FIELD_NUMBER: _ClassVar[int]
    ENV_OPTION_OVERRIDES_FIELD_NUMBER: _ClassVar[int]
    ALLOW_IN_PLACE_MLIR_MODIFICATION_FIELD_NUMBER: _ClassVar[int]
    parameter_is_tupled_arguments: bool
    executable_build_options: BuildOptions
    compile_portable_executable: bool
    env_option_overrides: _containers.MessageMap[str, OptionOverride]
    allow_in_place_mlir_modification: bool
    def __init__(self, parameter_is_tupled_arguments: _Optional[bool] = ..., executable_build_options: _Optional[_Union[BuildOptions, _Mapping]] = ..., compile_portable_executable: _Optional[bool] = ..., env_option_overrides: _Optional[_Mapping[str, OptionOverride]] = ..., allow_in_place_mlir_modification: _Optional[bool] = ...) -> None: ...

class OptionOverride(_message.Message):
    __slots__ = ("string_field", "bool_field", "int_field", "double_field")
    STRING_FIELD_FIELD_NUMBER: _ClassVar[int]
    BOOL_FIELD_FIELD_NUMBER: _ClassVar[int]
    INT_FIELD_FIELD_NUMBER: _ClassVar[int]
    DOUBLE_FIELD_FIELD_NUMBER: _ClassVar[int]
    string_field: str
    bool_field: bool
    int_field: int
    double_field: float
    def __init__(self, string_field: _Optional[str] = ..., bool_field: _Optional[bool] = ..., int_field: _Optional[int] = ..., double_field: _Optional[float] = ...) -> None: ...

class BuildOptions(_message.Message):
    __slots__ = ("device_ordinal", "debug_options", "num_replicas", "num_partitions", "use_spmd_partitioning", "device_assignment", "allow_spmd_sharding_propagation_to_output", "device_memory_size", "allow_spmd_sharding_propagation_to_parameters", "use_shardy_partitioner")
    DEVICE_ORDINAL_FIELD_NUMBER: _ClassVar[int]
    DEBUG_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    NUM_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    NUM_PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    USE_SPMD_PARTITIONING_FIELD_NUMBER: _ClassVar[int]
    DEVICE_ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    ALLOW_SPMD_SHARDING_PROPAGATION_TO_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_MEMORY_SIZE_FIELD_NUMBER: _ClassVar[int]
    ALLOW_SPMD_SHARDING_PROPAGATION_TO_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    USE_SHARDY_PARTITIONER_FIELD_NUMBER: _ClassVar[int]
    device_ordinal: int
    debug_options: bytes
    num_replicas: int
    num_partitions: int
    use_spmd_partitioning: bool
    device_assignment: DeviceAssignment
    allow_spmd_sharding_propagation_to_output: _containers.RepeatedScalarFieldContainer[bool]
    device_memory_size: int
    allow_spmd_sharding_propagation_to_parameters: _containers.RepeatedScalarFieldContainer[bool]
    use_shardy_partitioner: bool
    def __init__(self, device_ordinal: _Optional[int] = ..., debug_options: _Optional[bytes] = ..., num_replicas: _Optional[int] = ..., num_partitions: _Optional[int] = ..., use_spmd_partitioning: _Optional[bool] = ..., device_assignment: _Optional[_Union[DeviceAssignment, _Mapping]] = ..., allow_spmd_sharding_propagation_to_output: _Optional[_Iterable[bool]] = ..., device_memory_size: _Optional[int] = ..., allow_spmd_sharding_propagation_to_parameters: _Optional[_Iterable[bool]] = ..., use_shardy_partitioner: _Optional[bool] = ...) -> None: ...

class DeviceAssignment(_message.Message):
    __slots__ = ("replica_count", "computation_count", "computation_devices")
    class ComputationDevice(_message.Message):
        __slots__ = ("replica_device_ids",)
        REPLICA_DEVICE_IDS_FIELD_NUMBER: _ClassVar[int]
        replica_device_ids: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, replica_device_ids: _Optional[_Iterable[int]] = ...) -> None: ...
    REPLICA_COUNT_FIELD_NUMBER: _ClassVar[int]
    COMPUTATION_COUNT_FIELD_NUMBER: _ClassVar[int]
    COMPUTATION_DEVICES_FIELD_NUMBER: _ClassVar[int]
    replica_count: int
    computation_count: int
    computation_devices: _containers.RepeatedCompositeFieldContainer[DeviceAssignment.ComputationDevice]
    def __init__(self, replica_count: _Optional[int] = ..., computation_count: _Optional[int] = ..., computation_devices: _Optional[_Iterable[_Union[DeviceAssignment.ComputationDevice, _Mapping]]] = ...) -> None: ...

class HloModule(_message.Message):
    __slots__ = ("name", "host_program_shape", "input_output_alias", "spmd_output_sharding", "spmd_parameters_shardings", "stack_frame_index")
    class Aliases(_message.Message):
        __slots__ = ("entries",)
        class Entry(_message.Message):
            __slots__ = ("parameter_number", "parameter_shape_index")
            PARAMETER_NUMBER_FIELD_NUMBER: _ClassVar[int]
            PARAMETER_SHAPE_INDEX_FIELD_NUMBER: _ClassVar[int]
            parameter_number: int
            parameter_shape_index: _containers.RepeatedScalarFieldContainer[int]
            def __init__(self, parameter_number: _Optional[int] = ..., parameter_shape_index: _Optional[_Iterable[int]] = ...) -> None: ...
        ENTRIES_FIELD_NUMBER: _ClassVar[int]
        entries: _containers.RepeatedCompositeFieldContainer[HloModule.Aliases.Entry]
        def __init__(self, entries: _Optional[_Iterable[_Union[HloModule.Aliases.Entry, _Mapping]]] = ...) -> None: ...
    class StackFrameIndex(_message.Message):
        __slots__ = ("file_names", "function_names")
        FILE_NAMES_FIELD_NUMBER: _ClassVar[int]
        FUNCTION_NAMES_FIELD_NUMBER: _ClassVar[int]
        file_names: _containers.RepeatedScalarFieldContainer[str]
        function_names: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, file_names: _Optional[_Iterable[str]] = ..., function_names: _Optional[_Iterable[str]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    HOST_PROGRAM_SHAPE_FIELD_NUMBER: _ClassVar[int]
    INPUT_OUTPUT_ALIAS_FIELD_NUMBER: _ClassVar[int]
    SPMD_OUTPUT_SHARDING_FIELD_NUMBER: _ClassVar[int]
    SPMD_PARAMETERS_SHARDINGS_FIELD_NUMBER: _ClassVar[int]
    STACK_FRAME_INDEX_FIELD_NUMBER: _ClassVar[int]
    name: str
    host_program_shape: bytes
    input_output_alias: HloModule.Aliases
    spmd_output_sharding: bytes
    spmd_parameters_shardings: _containers.RepeatedScalarFieldContainer[bytes]
    stack_frame_index: HloModule.StackFrameIndex
    def __init__(self, name: _Optional[str] = ..., host_program_shape: _Optional[bytes] = ..., input_output_alias: _Optional[_Union[HloModule.Aliases, _Mapping]] = ..., spmd_output_sharding: _Optional[bytes] = ..., spmd_parameters_shardings: _Optional[_Iterable[bytes]] = ..., stack_frame_index: _Optional[_Union[HloModule.StackFrameIndex, _Mapping]] = ...) -> None: ...

class HloModuleConfig(_message.Message):
    __slots__ = ("entry_computation_layout", "replica_count", "num_partitions", "use_spmd_partitioning", "allow_spmd_sharding_propagation_to_output", "allow_spmd_sharding_propagation_to_parameters", "use_shardy_partitioner")
    ENTRY_COMPUTATION_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    REPLICA_COUNT_FIELD_NUMBER: _ClassVar[int]
    NUM_PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    USE_SPMD_PARTITIONING_FIELD_NUMBER: _ClassVar[int]
    ALLOW_SPMD_SHARDING_PROPAGATION_TO_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    ALLOW_SPMD_SHARDING_PROPAGATION_TO_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    USE_SHARDY_PARTITIONER_FIELD_NUMBER: _ClassVar[int]
    entry_computation_layout: bytes
    replica_count: int
    num_partitions: int
    use_spmd_partitioning: bool
    allow_spmd_sharding_propagation_to_output: _containers.RepeatedScalarFieldContainer[bool]
    allow_spmd_sharding_propagation_to_parameters: _containers.RepeatedScalarFieldContainer[bool]
    use_shardy_partitioner: bool
    def __init__(self, entry_computation_layout: _Optional[bytes] = ..., replica_count: _Optional[int] = ..., num_partitions: _Optional[int] = ..., use_spmd_partitioning: _Optional[bool] = ..., allow_spmd_sharding_propagation_to_output: _Optional[_Iterable[bool]] = ..., allow_spmd_sharding_propagation_to_parameters: _Optional[_Iterable[bool]] = ..., use_shardy_partitioner: _Optional[bool] = ...) -> None: ...

class HloModuleWithConfig(_message.Message):
    __slots__ = ("hlo_module", "config")
    HLO_MODULE_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    hlo_module: HloModule
    config: HloModuleConfig
    def __init__(self, hlo_module: _Optional[_Union[HloModule, _Mapping]] = ..., config: _Optional[_Union[HloModuleConfig, _Mapping]] = ...) -> None: ...
