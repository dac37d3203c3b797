"""Outboard's exceptions, one for each gRPC status code, and their form on the wire."""

from __future__ import annotations

import re
from typing import ClassVar

from outboard_proto.v1 import tensor_pb2


class Error(Exception):
    """Base of every error that Outboard reports. `code` is its gRPC status code."""

    code: ClassVar[int] = 2
    serial = 0
    """As in `Failure`."""

    def anew(self) -> Error:
        """A copy to raise, where one failure is raised many times and must gather no traceback."""
        copy = type(self)(*self.args)
        copy.serial = self.serial
        return copy


class Cancelled(Error):
    code = 1


class Unknown(Error):
    code = 2


class InvalidArgument(Error):
    code = 3


class DeadlineExceeded(Error):
    code = 4


class NotFound(Error):
    code = 5


class AlreadyExists(Error):
    code = 6


class PermissionDenied(Error):
    code = 7


class ResourceExhausted(Error):
    code = 8


class FailedPrecondition(Error):
    code = 9


class Aborted(Error):
    code = 10


class OutOfRange(Error):
    code = 11


class Unimplemented(Error):
    code = 12


class Internal(Error):
    code = 13


class Unavailable(Error):
    code = 14


class DataLoss(Error):
    code = 15


class Unauthenticated(Error):
    code = 16


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def code_name(error: Error | type[Error]) -> str:
    """The status code as gRPC and XLA spell it, such as INVALID_ARGUMENT."""
    return re.sub(r"(?<=.)(?=[A-Z])", "_", _BY_CODE[error.code].__name__).upper()


def from_code(code: int, message: str) -> Error:
    return _BY_CODE.get(code, Unknown)(message)


def from_wire(failure: tensor_pb2.Failure) -> Error:
    error = from_code(failure.code, failure.message)
    error.serial = failure.serial
    return error


def to_wire(error: Error) -> tensor_pb2.Failure:
    # Protobuf refuses lone surrogates, which file names in a message can hold.
    message = str(error).encode(errors="backslashreplace").decode()
    return tensor_pb2.Failure(code=error.code, message=message, serial=error.serial)
