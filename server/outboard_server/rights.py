"""What the holder of a token may do and use."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from outboard_proto.errors import PermissionDenied


class Permission(enum.StrEnum):
    VARIABLES = "variables"  # keep named variables, which outlive a session
    SHARE = "share"  # let other tokens read them
    PERSIST = "persist"  # keep them on the server's disk
    CHECKPOINTS = "checkpoints"  # read --data-dir
    KERNELS = "kernels"  # run raw kernels, such as Pallas and Triton


@dataclass(frozen=True)
class Token:
    """It holds no secret. Its name is unique among the live ones, and owns its variables."""

    name: str
    memory: int | None = None
    weight: float = 1
    permissions: frozenset[Permission] = frozenset(Permission) - {Permission.KERNELS}
    is_owner: bool = False

    def require(self, permission: Permission, action: str) -> None:
        if permission not in self.permissions:
            raise PermissionDenied(
                f"the token {self.name!r} may not {action}; the server's owner can grant that "
                f"with `outboard token create --allow {permission}`"
            )


OWNER = Token("owner", permissions=frozenset(Permission), is_owner=True)
