from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BundleHeader(_message.Message):
    __slots__ = ("num_shards", "big_endian", "version")
    class Version(_message.Message):
        __slots__ = ("min_consumer",)
        MIN_CONSUMER_FIELD_NUMBER: _ClassVar[int]
        min_consumer: int
        def __init__(self, min_consumer: _Optional[int] = ...) -> None: ...
    NUM_SHARDS_FIELD_NUMBER: _ClassVar[int]
    BIG_ENDIAN_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    num_shards: int
    big_endian: bool
    version: BundleHeader.Version
    def __init__(self, num_shards: _Optional[int] = ..., big_endian: _Optional[bool] = ..., version: _Optional[_Union[BundleHeader.Version, _Mapping]] = ...) -> None: ...

class BundleEntry(_message.Message):
    __slots__ = ("dtype", "shape", "shard", "offset", "size", "masked_crc32c", "slices")
    class Shape(_message.Message):
        __slots__ = ("axes", "unknown_rank")
        class Axis(_message.Message):
            __slots__ = ("length",)
            LENGTH_FIELD_NUMBER: _ClassVar[int]
            length: int
            def __init__(self, length: _Optional[int] = ...) -> None: ...
        AXES_FIELD_NUMBER: _ClassVar[int]
        UNKNOWN_RANK_FIELD_NUMBER: _ClassVar[int]
        axes: _containers.RepeatedCompositeFieldContainer[BundleEntry.Shape.Axis]
        unknown_rank: bool
        def __init__(self, axes: _Optional[_Iterable[_Union[BundleEntry.Shape.Axis, _Mapping]]] = ..., unknown_rank: _Optional[bool] = ...) -> None: ...
    class Slice(_message.Message):
        __slots__ = ("extents",)
        class Extent(_message.Message):
            __slots__ = ("start", "length")
            START_FIELD_NUMBER: _ClassVar[int]
            LENGTH_FIELD_NUMBER: _ClassVar[int]
            start: int
            length: int
            def __init__(self, start: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...
        EXTENTS_FIELD_NUMBER: _ClassVar[int]
        extents: _containers.RepeatedCompositeFieldContainer[BundleEntry.Slice.Extent]
        def __init__(self, extents: _Optional[_Iterable[_Union[BundleEntry.Slice.Extent, _Mapping]]] = ...) -> None: ...
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MASKED_CRC32C_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    dtype: int
    shape: BundleEntry.Shape
    shard: int
    offset: int
    size: int
    masked_crc32c: int
    slices: _containers.RepeatedCompositeFieldContainer[BundleEntry.Slice]
    def __init__(self, dtype: _Optional[int] = ..., shape: _Optional[_Union[BundleEntry.Shape, _Mapping]] = ..., shard: _Optional[int] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ..., masked_crc32c: _Optional[int] = ..., slices: _Optional[_Iterable[_Union[BundleEntry.Slice, _Mapping]]] = ...) -> None: ...

class CheckpointState(_message.Message):
    __slots__ = ("model_checkpoint_path", "all_model_checkpoint_paths", "all_model_checkpoint_timestamps", "last_preserved_timestamp")
    MODEL_CHECKPOINT_PATH_FIELD_NUMBER: _ClassVar[int]
    ALL_MODEL_CHECKPOINT_PATHS_FIELD_NUMBER: _ClassVar[int]
    ALL_MODEL_CHECKPOINT_TIMESTAMPS_FIELD_NUMBER: _ClassVar[int]
    LAST_PRESERVED_TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    model_checkpoint_path: str
    all_model_checkpoint_paths: _containers.RepeatedScalarFieldContainer[str]
    all_model_checkpoint_timestamps: _containers.RepeatedScalarFieldContainer[float]
    last_preserved_timestamp: float
    def __init__(self, model_checkpoint_path: _Optional[str] = ..., all_model_checkpoint_paths: _Optional[_Iterable[str]] = ..., all_model_checkpoint_timestamps: _Optional[_Iterable[float]] = ..., last_preserved_timestamp: _Optional[float] = ...) -> None: ...
