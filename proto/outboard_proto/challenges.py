"""Challenge and response for calls without TLS, on which a token never travels as it is.

It follows SCRAM (RFC 5802). Both ends know the token's SHA-256. The server signs two nonces with
that key, and the client then masks its token for one call. The server unmasks it and checks its
hash, so the key alone lets nobody in. docs/protocol.md gives the steps.
"""

from __future__ import annotations

import hashlib
import hmac
from typing import NamedTuple

from outboard_proto.errors import Unauthenticated

CHALLENGE_PREFIX = "Challenge "
RESPONSE_PREFIX = "Response "
PROOF_KEY = "outboard-proof"
NONCE_BYTES = 16
GOODBYE = "goodbye"
"""The purpose of a response that can only end a session. Any other is a method's path."""


def key_of(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def key_id(key: bytes) -> str:
    """Tells the server which key to use, and nobody else anything."""
    return hashlib.sha256(b"key id " + key).hexdigest()


def proof(key: bytes, nonces: str) -> str:
    """The server's answer to a challenge. `nonces` is the client's, and then its own."""
    return _sign(key, "proof", nonces).hex()


def confirmation(key: bytes, nonces: str) -> str:
    """The server's answer to a response, which may have come by another connection."""
    return _sign(key, "confirmation", nonces).hex()


def matches(offered: str, expected: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), expected.encode())


class Response(NamedTuple):
    """A token that only its server can read, and will take once, for one purpose."""

    key_id: str
    nonces: str
    purpose: str
    masked: bytes

    @classmethod
    def of(cls, token: str, nonces: str, purpose: str) -> Response:
        key = key_of(token)
        return cls(key_id(key), nonces, purpose, mask(token.encode(), key, nonces, purpose))

    @classmethod
    def parse(cls, text: str) -> Response:
        try:
            _, id, nonces, purpose, masked = text.split(" ")
            return cls(id, nonces, purpose, bytes.fromhex(masked))
        except ValueError:
            raise Unauthenticated("the response to the challenge is malformed") from None

    def __str__(self) -> str:
        return f"{RESPONSE_PREFIX}{self.key_id} {self.nonces} {self.purpose} {self.masked.hex()}"

    def token(self, key: bytes) -> str:
        return mask(self.masked, key, self.nonces, self.purpose).decode("ascii", "replace")


def _sign(key: bytes, *words: str) -> bytes:
    return hmac.digest(key, " ".join(words).encode(errors="replace"), "sha256")


def mask(data: bytes, key: bytes, nonces: str, purpose: str) -> bytes:
    pad = hashlib.shake_256(_sign(key, "mask", nonces, purpose)).digest(len(data))
    return bytes(a ^ b for a, b in zip(data, pad, strict=True))
