"""Where a program calls its host, and what each such call must return."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxlib.mlir import ir

from outboard_proto import dtypes
from outboard_proto.errors import InvalidArgument, Unimplemented
from outboard_proto.formats.compiling_pb2 import Facts
from outboard_proto.shapes import TensorSpec
from outboard_server.xla.collectives import channel

MAX_CALLBACKS = 1 << 16

_DTYPES = {
    "i1": "bool",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}


@dataclass
class CallbackSite:
    """What one host callback returns. A TPU's is a chain of sends, then of recvs."""

    results: list[TensorSpec] = field(default_factory=list)
    sent: list[TensorSpec] = field(default_factory=list)
    send_channels: list[int] = field(default_factory=list)
    recv_channels: list[int] = field(default_factory=list)


Sites = list[CallbackSite | None]
"""By index. None stands for a callback that was optimized away."""


def to_wire(site: CallbackSite | None) -> Facts.Callback:
    if site is None:
        return Facts.Callback()
    return Facts.Callback(
        is_called=True,
        results=[spec.to_wire() for spec in site.results],
        sent=[spec.to_wire() for spec in site.sent],
        send_channels=site.send_channels,
        recv_channels=site.recv_channels,
    )


def from_wire(site: Facts.Callback) -> CallbackSite | None:
    if not site.is_called:
        return None
    return CallbackSite(
        list(map(TensorSpec.from_wire, site.results)),
        list(map(TensorSpec.from_wire, site.sent)),
        list(site.send_channels),
        list(site.recv_channels),
    )


def add_call(sites: Sites, operation: Any, config: Mapping[str, Any]) -> None:
    """For a custom call, whose attributes are `config`."""
    index = config.get("index")
    if not isinstance(index, int) or not 0 <= index < MAX_CALLBACKS:
        raise InvalidArgument(f"a host callback needs one `index` attribute below {MAX_CALLBACKS}")
    site = CallbackSite([_spec(result.type) for result in operation.results])
    sites += [None] * (index + 1 - len(sites))
    # XLA copies whatever a callback returns into buffers of these sizes, unchecked.
    if sites[index] not in (None, site):
        raise InvalidArgument(f"host callback {index} is called with two kinds of result")
    sites[index] = site


def add_transfer(sites: Sites, operation: Any, chains: dict[Any, CallbackSite]) -> None:
    """For a send or a recv. `chains` maps each token that one made to its callback."""
    *operands, token = operation.operands
    *results, next_token = operation.results
    site = chains.get(token)
    if operation.name.endswith(".send"):
        if site is None or site.recv_channels:
            sites.append(site := CallbackSite())
        site.sent += [_spec(operand.type) for operand in operands]
        site.send_channels.append(channel(operation))
    elif site is not None:
        site.results += [_spec(result.type) for result in results]
        site.recv_channels.append(channel(operation))
    if site is None or len(operands) + len(results) != 1:
        raise Unimplemented("a host transfer carries one array, and a recv must follow a send")
    chains[next_token] = site


def _spec(type: Any) -> TensorSpec:
    if str(type) == "!stablehlo.token":
        return TensorSpec((), dtypes.TOKEN)
    if not isinstance(type, ir.RankedTensorType):
        raise InvalidArgument(f"a host callback cannot return {type}")
    element = str(type.element_type)
    name = _DTYPES.get(element) or re.sub(
        r"(ui|i|f)([0-9]+)(E.*)?",
        lambda match: (
            {"ui": "uint", "i": "int", "f": "float"}[match[1]]
            + match[2]
            + (f"_{match[3].lower()}" if match[3] else "")
        ),
        element,
    )
    return TensorSpec(type.shape, name)
