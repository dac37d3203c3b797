"""Having a server without TLS prove that it knows the token, before anything else is sent."""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections.abc import Callable, Generator, Mapping

from outboard.wire.connection import ConnectionEnded, Unproven
from outboard.wire.grpc_internals import Duplex
from outboard_proto import challenges, errors
from outboard_proto.challenges import PROOF_KEY, Response


class Challenge:
    """For one call. Its texts go in the `authorization` metadata."""

    def __init__(self, token: str) -> None:
        self._token, self._key = token, challenges.key_of(token)
        self._nonces = secrets.token_hex(challenges.NONCE_BYTES)
        id = challenges.key_id(self._key)
        # A client with no token only hears the refusal. No server takes it, and none can prove.
        self.text = f"{challenges.CHALLENGE_PREFIX}{id} {self._nonces}" if token else ""

    def check_proof(self, ending: ConnectionEnded | None) -> None:
        """Of the call that carried the challenge, which a server refuses. None if it did not."""
        if ending is None or not ending.code:
            raise _impostor()
        if ending.code != errors.Unauthenticated.code or not self._token:
            raise ConnectionEnded(ending.code, ending.details)
        if PROOF_KEY not in ending.trailers:
            raise Unproven(
                errors.FailedPrecondition.code,
                "did not prove that it knows the token, so the token was not sent. If it runs "
                "Outboard 0.1.0, upgrade it, or restart it with --tls and use its new address",
            )
        if not (answer := ending.trailers[PROOF_KEY]):
            raise ConnectionEnded(ending.code, ending.details)
        nonce, _, proof = answer.partition(" ")
        self._nonces += nonce
        if not challenges.matches(proof, challenges.proof(self._key, self._nonces)):
            raise _impostor()

    def response(self, purpose: str) -> str:
        """Once the proof has been checked."""
        return str(Response.of(self._token, self._nonces, purpose))

    def check_confirmation(self, headers: Mapping[str, str]) -> None:
        """gRPC reconnects by itself, and the port may have changed hands since the proof."""
        expected = challenges.confirmation(self._key, self._nonces)
        if not challenges.matches(headers.get(PROOF_KEY, ""), expected):
            raise _impostor()


class ProvenCall:
    """A `Duplex` that holds its first frame back until the server has proved itself.

    The reader does the waiting, so that a challenge is cancelled and timed like any greeting.
    """

    def __init__(self, open: Callable[[str], Duplex], method: str, challenge: Challenge) -> None:
        self.challenge = challenge
        self._open, self._method = open, method
        self._lock = threading.RLock()  # a finalizer may cancel on any thread
        self._calls = [open(challenge.text)]
        self._first_frame: bytes | None = None
        self._is_proven = self._is_cancelled = False

    def write(self, frame: bytes) -> None:
        if not self._is_proven:
            with self._lock:
                if not self._is_proven:
                    self._first_frame = frame
                    return
        self._calls[-1].write(frame)

    def read(self) -> Generator[bytes]:
        self.challenge.check_proof(_refusal(self._calls[0]))
        with self._lock:
            self._calls.append(call := self._open(self.challenge.response(self._method)))
            if self._is_cancelled:
                call.cancel()
            elif self._first_frame is not None:
                call.write(self._first_frame)
            self._is_proven = True
        yield from call.read(self.challenge.check_confirmation)

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            self._calls[-1].cancel()

    def close(self) -> None:
        for call in self._calls:
            call.close()


def _refusal(call: Duplex) -> ConnectionEnded | None:
    try:
        with contextlib.closing(call.read()) as frames:
            next(frames)
    except ConnectionEnded as ending:
        return ending.with_traceback(None)
    return None


def _impostor() -> Unproven:
    return Unproven(
        errors.Unauthenticated.code,
        "failed to prove that it knows the token, so the token was not sent. Something else "
        "answers in the server's place",
    )
