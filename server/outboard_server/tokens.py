"""The owner's token, which lasts as long as the state folder does."""

from __future__ import annotations

import fcntl
import hmac
import secrets
from pathlib import Path

from outboard_proto import addresses
from outboard_proto.errors import FailedPrecondition, InvalidArgument
from outboard_server.files import write_private
from outboard_server.rights import OWNER, Token


def owner_token(state_dir: Path) -> str:
    """Read the token, or make it. Servers that start together agree on one."""
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = state_dir / "owner-token"
    with (state_dir / "owner-token.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            write_private(path, secrets.token_hex(24) + "\n")
    try:
        return addresses.parse_token(path.read_text(errors="replace"))
    except InvalidArgument as error:
        raise FailedPrecondition(
            f"{path} is damaged ({error}); delete it to get a new one"
        ) from None


class TokenBook:
    def __init__(self, state_dir: Path) -> None:
        self.owner_secret = owner_token(state_dir)

    def find(self, secret: str) -> Token | None:
        """The live token that has this secret."""
        return OWNER if hmac.compare_digest(secret.encode(), self.owner_secret.encode()) else None
