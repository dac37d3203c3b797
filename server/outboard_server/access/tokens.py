"""The tokens of a credentials folder, which several servers may share, or only read."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import errno
import hashlib
import hmac
import secrets
import threading
import time
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from outboard_proto import addresses
from outboard_proto.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
)
from outboard_server.access import rights, token_file
from outboard_server.access.rights import OWNER, Token
from outboard_server.access.token_file import MAX_TOKENS, Entry
from outboard_server.files import locked, write_private

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class TokenBook:
    """The file is the truth: each question reads it, and each change locks, reads and replaces it.

    Any thread may call any method.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.owner_secret = _owner_secret(folder / "owner-token")
        self.on_read: Callable[[list[Token]], None] = lambda tokens: None
        """Gets the live tokens before any caller does, and never an older list after a newer."""
        self._lock = threading.Lock()
        self._path = folder / "tokens.json"
        self._decoded: tuple[bytes | None, list[Entry] | str] = (None, [])
        self.entries()

    def entries(self) -> list[Entry]:
        """Oldest first, without the owner's. Raises FailedPrecondition if the file is unusable."""
        with self._lock:
            entries = self._read()
            self.on_read([entry.token for entry in entries])
        return entries

    def _read(self) -> list[Entry]:
        # The bytes are compared, since two quick changes can leave the same size, time and inode.
        try:
            with self._path.open("rb") as file:
                data = file.read(token_file.MAX_BYTES + 1)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise FailedPrecondition(f"cannot read {self._path}: {error.strerror}") from None
        known, outcome = self._decoded
        if data != known:
            try:
                outcome = token_file.decode(data, str(self._path))
            except FailedPrecondition as damage:
                outcome = str(damage)
            self._decoded = data, outcome
        if isinstance(outcome, str):
            raise FailedPrecondition(outcome)
        return list(outcome)

    def find(self, secret: str) -> Token | None:
        """The live token that has this secret. The time taken says nothing of a near miss."""
        digest = _digest(secret)
        if hmac.compare_digest(digest, _digest(self.owner_secret)):
            with contextlib.suppress(FailedPrecondition):
                self.entries()  # so that what the owner sees next is up to date
            return OWNER
        found = [token for token, _ in self.entries() if hmac.compare_digest(digest, token.digest)]
        return found[0] if found else None

    def create(self, wanted: Token) -> tuple[Entry, str]:
        """Returns the secret too, which is stored nowhere."""
        secret = _new_secret()
        name = unicodedata.normalize("NFC", wanted.name)
        token = dataclasses.replace(wanted, name=name, digest=_digest(secret))
        rights.check(token)
        with self._changing("no token was made") as entries:
            for other, _ in entries:
                if rights.folded(other.name) == rights.folded(name):
                    raise AlreadyExists(
                        f"there is already a token named {other.name!r}; `outboard token edit` "
                        "changes its rights, and `outboard token rotate` its secret"
                    )
            if len(entries) >= MAX_TOKENS:
                raise ResourceExhausted(
                    f"the server already has its limit of {MAX_TOKENS} tokens; revoke one"
                )
            entries.append(
                entry := Entry(token, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()))
            )
        return entry, secret

    def edit(self, name: str, change: Callable[[Token], Token]) -> Entry:
        """`change` runs under the file's lock, so it undoes no other server's edit."""
        with self._changing("the token is as it was") as entries:
            index = _index(entries, name)
            entries[index] = entry = entries[index]._replace(token=change(entries[index].token))
            rights.check(entry.token)
        return entry

    def rotate(self, name: str) -> tuple[Token, str]:
        """Returns the new secret too."""
        secret = _new_secret()
        entry = self.edit(
            name, lambda old: dataclasses.replace(old, digest=_digest(secret), first_id=old.id)
        )
        return entry.token, secret

    def revoke(self, name: str) -> Token:
        with self._changing("the token still works") as entries:
            return entries.pop(_index(entries, name)).token

    def named(self, name: str) -> Token:
        entries = self.entries()
        return OWNER if rights.folded(name) == OWNER.name else entries[_index(entries, name)].token

    @contextlib.contextmanager
    def _changing(self, if_full: str) -> Iterator[list[Entry]]:
        try:
            with locked(self._path):
                yield (entries := self.entries())
                write_private(self._path, token_file.encode(entries))
        except OSError as error:
            cause = f"cannot write {self._path}: {error.strerror}"
            if error.errno in _NO_ROOM:
                raise ResourceExhausted(f"{cause}; {if_full}") from None
            if error.errno in (errno.EROFS, errno.EACCES):  # a read-only mount gives either
                cause += "; if the folder is a copy, such as a Secret, change the original"
            raise FailedPrecondition(cause) from None


def _index(entries: list[Entry], name: str) -> int:
    wanted, names = rights.folded(name), [rights.folded(token.name) for token, _ in entries]
    if wanted == OWNER.name:
        raise InvalidArgument(
            "the owner's token cannot be changed or revoked; to replace it, delete owner-token in "
            "the state or credentials folder and restart the server"
        )
    if wanted not in names:
        # What was typed is not repeated: it may be the token's secret.
        close = difflib.get_close_matches(wanted, names, 1)
        hint = close and f"did you mean {entries[names.index(close[0])].token.name!r}?"
        raise NotFound(f"no token has that name; {hint or 'see `outboard token list`'}")
    return names.index(wanted)


def _owner_secret(path: Path) -> str:
    """Read it, or make it. Servers that start together agree on one."""
    if not path.exists():  # the folder may be read-only, and then cannot be locked
        with locked(path):
            if not path.exists():
                write_private(path, _new_secret() + "\n")
    try:
        return addresses.parse_token(path.read_text("utf-8", errors="replace"))
    except InvalidArgument as error:
        raise FailedPrecondition(
            f"{path} is damaged ({error}); delete it to get a new one"
        ) from None


def _new_secret() -> str:
    return secrets.token_hex(24)


def _digest(secret: str) -> bytes:
    """A secret is 192 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()
