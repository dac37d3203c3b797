"""The format of tokens.json: each token's rights, and the hash of its secret.

Version 2 added `origins`. A file of version 1 is read as it is, and the next change upgrades it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from google.protobuf import json_format

from outboard_proto.errors import FailedPrecondition, InvalidArgument
from outboard_proto.v1.admin_pb2 import TokenFile, TokenInfo
from outboard_server.access import rights
from outboard_server.access.rights import Permission, Token

VERSION = 2
MAX_TOKENS = 1000
MAX_BYTES = 4 << 20


class Entry(NamedTuple):
    token: Token
    created: str

    def info(self) -> TokenInfo:
        token = self.token
        return TokenInfo(
            name=token.name,
            memory=token.memory,
            weight=token.weight,
            permissions=[each for each in Permission if each in token.permissions],
            created=self.created,
        )


def encode(entries: Iterable[Entry]) -> str:
    file = TokenFile(version=VERSION)
    for entry in entries:
        token, sha256 = entry.token, entry.token.digest.hex()
        file.tokens.add(token=entry.info(), sha256=sha256)
        if token.first_id or token.former_name:
            origin = TokenFile.Origin(id=token.first_id, former_name=token.former_name)
            file.origins[sha256].CopyFrom(origin)
    return json_format.MessageToJson(file, ensure_ascii=False) + "\n"


def decode(data: bytes, where: str) -> list[Entry]:
    try:
        if len(data) > MAX_BYTES:
            raise InvalidArgument(f"it is larger than {MAX_BYTES >> 20} MiB")
        text = data.decode("utf-8-sig")
        _check_version(json.loads(text), where)
        return _entries(json_format.Parse(text, TokenFile()))
    except (ValueError, RecursionError, json_format.ParseError, InvalidArgument) as error:
        cause = " ".join(str(error).split())[:300]
        raise FailedPrecondition(
            f"{where} is damaged ({cause}); mend it, or delete it to revoke every token in it"
        ) from None


def _check_version(document: object, where: str) -> None:
    """Comes first, since a newer format may differ in everything else."""
    version = document.get("version") if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InvalidArgument('it lacks a "version" that is a whole number from 1 up')
    if version > VERSION:
        raise FailedPrecondition(
            f"{where} has format {version}, but this Outboard reads only up to format {VERSION}; "
            "upgrade it, or give it another --state-dir"
        )


def _entries(file: TokenFile) -> list[Entry]:
    if len(file.tokens) > MAX_TOKENS:
        raise InvalidArgument(f"it has {len(file.tokens)} tokens, and the limit is {MAX_TOKENS}")
    entries = []
    seen: dict[tuple[str, str | bytes], int] = {}
    origins = {sha256.lower(): origin for sha256, origin in file.origins.items()}
    for number, stored in enumerate(file.tokens, 1):
        default = TokenFile.Origin(former_name=stored.token.name if file.version == 1 else "")
        try:
            entries.append(entry := _entry(stored, origins.get(stored.sha256.lower(), default)))
        except InvalidArgument as error:
            raise InvalidArgument(f"entry {number}: {error}") from None
        token = entry.token
        for key in (("name", rights.folded(token.name)), ("hash", token.digest), ("id", token.id)):
            if (first := seen.setdefault(key, number)) != number:
                raise InvalidArgument(f"entries {first} and {number} have the same {key[0]}")
    return entries


def _entry(stored: TokenFile.Entry, origin: TokenFile.Origin) -> Entry:
    if not re.fullmatch("[0-9a-fA-F]{64}", stored.sha256):
        raise InvalidArgument("its sha256 is not 64 hexadecimal digits")
    if origin.id and not re.fullmatch(f"[0-9a-f]{{{rights.ID_LENGTH}}}", origin.id):
        raise InvalidArgument(f"its id is not {rights.ID_LENGTH} lower-case hexadecimal digits")
    info = stored.token
    token = Token(
        info.name,
        info.memory if info.HasField("memory") else None,
        info.weight if info.HasField("weight") else 1,
        rights.permissions_named(info.permissions),
        digest=bytes.fromhex(stored.sha256),
        first_id=origin.id,
        former_name=origin.former_name,
    )
    rights.check(token)
    return Entry(token, info.created)
