"""The op catalog: signatures, shape rules and lowerings. It does no I/O and runs no program."""

from outboard_server.ops.attributes import Attribute, Constant, Kind
from outboard_server.ops.bound import BoundOp
from outboard_server.ops.catalog import SIGNATURES, bind
from outboard_server.ops.definition import Input, Signature
from outboard_server.ops.facts import MAX_STATIC_ELEMENTS, Fact

__all__ = [
    "MAX_STATIC_ELEMENTS",
    "SIGNATURES",
    "Attribute",
    "BoundOp",
    "Constant",
    "Fact",
    "Input",
    "Kind",
    "Signature",
    "bind",
]
