from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Credit(_message.Message):
    __slots__ = ("bytes", "quota")
    BYTES_FIELD_NUMBER: _ClassVar[int]
    QUOTA_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    quota: int
    def __init__(self, bytes: _Optional[int] = ..., quota: _Optional[int] = ...) -> None: ...

class Reserve(_message.Message):
    __slots__ = ("unspent", "bytes", "memory", "executable", "surrender")
    UNSPENT_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    EXECUTABLE_FIELD_NUMBER: _ClassVar[int]
    SURRENDER_FIELD_NUMBER: _ClassVar[int]
    unspent: int
    bytes: int
    memory: int
    executable: int
    surrender: bool
    def __init__(self, unspent: _Optional[int] = ..., bytes: _Optional[int] = ..., memory: _Optional[int] = ..., executable: _Optional[int] = ..., surrender: _Optional[bool] = ...) -> None: ...

class AwaitRecall(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
