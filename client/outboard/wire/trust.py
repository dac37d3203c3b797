"""Whom a client trusts over TLS, and as whom it comes, whatever then carries the session."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import ssl
import threading
from collections.abc import Iterator
from pathlib import Path

import cachetools
from cryptography import x509

from outboard import settings
from outboard.wire import probes
from outboard.wire.routes import Route
from outboard_proto import errors, pem, pins
from outboard_proto.addresses import HASH_PIN_PREFIX

CA_VARIABLE = "OUTBOARD_CA_FILE"
CERTIFICATE_VARIABLE = "OUTBOARD_CLIENT_CERT"
KEY_VARIABLE = "OUTBOARD_CLIENT_KEY"

# Certificates by their hash pins. Not for long, since a renewal that keeps the key replaces one.
_fetched: cachetools.TTLCache[str, x509.Certificate] = cachetools.TTLCache(64, ttl=60)
_fetched_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Trust:
    """The server must show a certificate for `name` that is one of `roots`, or descends from one.

    With no roots, the TLS library's own apply.
    """

    name: str
    roots: bytes | None
    identity: pem.Identity | None

    def context(self) -> ssl.SSLContext:
        """The same rules, for a plain socket."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if self.roots is None:
            context.load_default_certs()
        else:
            context.load_verify_locations(cadata=self.roots.decode("ascii", "ignore"))
        if self.identity is not None:
            self.identity.load_into(context)
        return context


def trust_for(route: Route, seconds: float) -> Trust:
    """Only a hash pin that has not been seen lately makes this connect, to get the certificate."""
    address, identity = route.address, _identity()
    if address.pin.startswith(HASH_PIN_PREFIX):
        certificate = _pinned_certificate(route, identity, seconds)
        return Trust(pem.some_name(certificate), pem.encode([certificate]), identity)
    if address.pin:
        return Trust(pins.NAME, _pinned_root(address.pin), identity)
    roots = None
    if ca_file := _path_in(CA_VARIABLE):
        with _naming(CA_VARIABLE):
            roots = pem.read_roots(ca_file)
    elif system_file := ssl.get_default_verify_paths().cafile:
        roots = Path(system_file).read_bytes()
    return Trust(route.name, roots, identity)


def forget(pin: str) -> None:
    with _fetched_lock:
        _fetched.pop(pin, None)


def wrong_pin(route: Route) -> errors.Error:
    return errors.Unauthenticated(
        f"the certificate of {route} does not match the address's pin, so the token was not sent. "
        "Either the server has a new key, and its owner can give you the new pin, or something "
        "else answers in its place"
    )


@functools.lru_cache(64)
def _pinned_root(pin: str) -> bytes:
    return pem.encode([pins.root_for(pin)])


def _pinned_certificate(
    route: Route, identity: pem.Identity | None, seconds: float
) -> x509.Certificate:
    pin = route.address.pin
    with _fetched_lock:
        certificate = _fetched.get(pin)
    if certificate is not None:
        return certificate
    try:
        certificate = probes.shown_certificate(route, identity, seconds)
    except OSError as error:
        cause = error.strerror or str(error)
        raise probes.lack_of_tls(route, error) or route.unreachable(cause) from None
    if certificate is None or pins.of_certificate(certificate) != pin:
        raise wrong_pin(route)
    with _fetched_lock:
        _fetched[pin] = certificate
    return certificate


def _identity() -> pem.Identity | None:
    certificate, key = _path_in(CERTIFICATE_VARIABLE), _path_in(KEY_VARIABLE)
    if certificate is None:
        if key is not None:
            raise errors.InvalidArgument(f"{KEY_VARIABLE} needs {CERTIFICATE_VARIABLE} too")
        return None
    with _naming(f"{CERTIFICATE_VARIABLE} and {KEY_VARIABLE}"):
        return pem.read_identity(certificate, key)


def _path_in(variable: str) -> Path | None:
    text = settings.read(variable)
    return Path(os.path.expanduser(text)) if text else None  # noqa: PTH111 (Path's can raise)


@contextlib.contextmanager
def _naming(variables: str) -> Iterator[None]:
    try:
        yield
    except errors.InvalidArgument as error:
        raise errors.InvalidArgument(f"check {variables}: {error}") from None
