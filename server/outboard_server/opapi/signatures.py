"""The op catalog as clients see it."""

from __future__ import annotations

import functools
from typing import Any

from outboard_proto import attributes, dtypes
from outboard_proto.v1.operations_pb2 import AttributeValue, OpSignature
from outboard_proto.v1.ops_pb2 import OpReply
from outboard_server.ops import SIGNATURES, Attribute, Constant, Signature


@functools.cache
def listing() -> OpReply:
    return OpReply(signatures=map(_signature, SIGNATURES.values()))


def _signature(signature: Signature) -> OpSignature:
    return OpSignature(
        name=signature.name,
        family=signature.family,
        summary=signature.summary,
        inputs=[
            OpSignature.Input(
                name=entry.name,
                dtypes=map(dtypes.to_wire, entry.dtypes),
                group=entry.group,
                is_list=entry.is_list,
                min_length=entry.min_length,
                is_static=entry.static,
            )
            for entry in signature.inputs
        ],
        attributes=map(_attribute, signature.attributes),
        outputs=signature.outputs,
        count_attribute=signature.count_attribute,
        count_input=signature.count_input,
        stateful=signature.stateful,
    )


def _attribute(attribute: Attribute) -> OpSignature.Attribute:
    def encode(value: Any, is_list: bool) -> AttributeValue:
        plain = value.array if isinstance(value, Constant) else value
        return attributes.to_wire(plain, attribute.kind, is_list)

    default = encode(attribute.default, attribute.is_list) if attribute.has_default else None
    return OpSignature.Attribute(
        name=attribute.name,
        kind=attribute.kind,
        is_list=attribute.is_list,
        required=attribute.required,
        default_value=default,
        allowed=[encode(value, False) for value in attribute.allowed],
    )
