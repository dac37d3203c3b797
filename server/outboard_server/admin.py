"""The calls that look at a server and manage it."""

from __future__ import annotations

from typing import Any

import grpc

from outboard_server.host import Host


def methods(host: Host) -> dict[str, Any]:
    """gRPC handlers, by the name of their method in the Outboard service."""
    return {
        "Status": grpc.unary_unary_rpc_method_handler(
            lambda request, context: host.status().SerializeToString()
        )
    }
