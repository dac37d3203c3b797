"""What the holder of a token may do and use."""

from __future__ import annotations

import enum
import functools
import hashlib
import shlex
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field

from outboard_proto.errors import InvalidArgument, PermissionDenied

MAX_NAME_LENGTH = 64
ID_LENGTH = 12
MIN_WEIGHT, MAX_WEIGHT = 0.01, 1000
MAX_MEMORY = (1 << 63) - 1


class Permission(enum.StrEnum):
    VARIABLES = "variables"  # keep named variables, which outlive a session
    SHARE = "share"  # let other tokens read them
    PERSIST = "persist"  # keep them on the server's disk
    CHECKPOINTS = "checkpoints"  # read --data-dir
    KERNELS = "kernels"  # run raw kernels, such as Pallas and Triton


DEFAULT_PERMISSIONS = frozenset(Permission) - {Permission.KERNELS}


@dataclass(frozen=True)
class Token:
    """It holds no secret. Its name is unique among the live ones."""

    name: str
    memory: int | None = None
    weight: float = 1
    permissions: frozenset[Permission] = DEFAULT_PERMISSIONS
    is_owner: bool = False
    digest: bytes = field(default=b"", repr=False)
    """Of its secret."""
    first_id: str = ""
    """Set once the secret has been rotated."""
    former_name: str = ""
    """Set if Outboard 0.1.0 made the token: the name under which that persisted its variables."""

    @functools.cached_property
    def id(self) -> str:
        """Owns its variables. It outlasts a rotation, and no later token has it."""
        return self.first_id or hashlib.sha256(self.digest).hexdigest()[:ID_LENGTH]

    def require(self, permission: Permission, action: str) -> None:
        if permission not in self.permissions:
            raise PermissionDenied(
                f"the token {self.name!r} may not {action}; the server's owner can grant that "
                f"with `outboard token edit {shlex.quote(self.name)} --allow {permission}`"
            )

    def oversees(self, other: Token) -> bool:
        """Whether its holder may see and end that token's sessions."""
        return self.is_owner or self.id == other.id


OWNER = Token("owner", permissions=frozenset(Permission), is_owner=True, first_id="owner")


def check(token: Token) -> None:
    """Refuse a name, quota or weight that no holder may have."""
    _check_name(token.name)
    if token.memory is not None and not 0 < token.memory <= MAX_MEMORY:
        raise InvalidArgument(
            f"a token's memory is from 1 to 2^63 - 1 bytes, not {token.memory}; "
            "leave it out for no quota"
        )
    if not MIN_WEIGHT <= token.weight <= MAX_WEIGHT:
        raise InvalidArgument(
            f"a token's weight is from {MIN_WEIGHT} to {MAX_WEIGHT}, not {token.weight:.10g}"
        )


def _check_name(name: str) -> None:
    """Errors do not repeat the name, which could be an address pasted in the wrong place."""
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise InvalidArgument(
            f"a token's name has 1 to {MAX_NAME_LENGTH} characters, not {len(name)}"
        )
    for character in name:
        if not character.isprintable() or character in "/\\":
            raise InvalidArgument(f"a token's name cannot contain {character!r}")
    if name[0] in " .-":
        raise InvalidArgument(f"a token's name cannot start with {name[0]!r}")
    if name[-1] == " ":
        raise InvalidArgument("a token's name cannot end with a space")
    if folded(name) == OWNER.name:
        raise InvalidArgument(f"the name {OWNER.name!r} is reserved for the server's own token")


def folded(name: str) -> str:
    """Equal for names that people, and some file systems, would take for the same."""
    return unicodedata.normalize("NFKC", name).casefold()


def permissions_named(names: Iterable[str]) -> frozenset[Permission]:
    named = set(names)
    if unknown := named - set(Permission):
        raise InvalidArgument(
            f"there is no permission {min(unknown)[:20]!r}; choose from {', '.join(Permission)}"
        )
    return frozenset(map(Permission, named))


def granted(
    allow: Iterable[str], deny: Iterable[str], present: frozenset[Permission] = DEFAULT_PERMISSIONS
) -> frozenset[Permission]:
    """The present permissions, with these changes."""
    allowed, denied = permissions_named(allow), permissions_named(deny)
    if both := allowed & denied:
        raise InvalidArgument(f"the permission '{min(both)}' is both allowed and denied")
    return (present | allowed) - denied
