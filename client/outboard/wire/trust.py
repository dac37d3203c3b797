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
from cryptography.exceptions import UnsupportedAlgorithm

from outboard.wire.routes import PLAINTEXT_VARIABLE, Route
from outboard_proto import errors, pem, pins
from outboard_proto.addresses import HASH_PIN_PREFIX, Address

CA_VARIABLE = "OUTBOARD_CA_FILE"
CERTIFICATE_VARIABLE = "OUTBOARD_CLIENT_CERT"
KEY_VARIABLE = "OUTBOARD_CLIENT_KEY"

_DIAGNOSIS_SECONDS = 3
# OpenSSL's X509_V_ERR_ codes.
_OUT_OF_DATE = (9, 10)
_OTHER_HOST = (62, 64)
_CERTIFICATE_REQUEST = (22, 13)  # the record's type, and the message's
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"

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
        certificate = _pinned_certificate(route, seconds)
        return Trust(pem.some_name(certificate), pem.encode([certificate]), identity)
    if address.pin:
        return Trust(pins.NAME, _pinned_root(address.pin), identity)
    roots = None
    if ca_file := _path_in(CA_VARIABLE):
        with _naming(CA_VARIABLE):
            roots = pem.encode(pem.read_certificates(ca_file))
    elif system_file := ssl.get_default_verify_paths().cafile:
        roots = Path(system_file).read_bytes()
    return Trust(_expected_name(address), roots, identity)


def diagnose(route: Route, trust: Trust | None) -> errors.Error | None:
    """After a failure to connect: what TLS has to do with it, if anything. Sends no token."""
    try:
        if trust is None:
            _shown_certificate(route, _DIAGNOSIS_SECONDS)
            return errors.FailedPrecondition(
                f"{_server(route)} speaks TLS, but the address has no pin (?pin=...) or ?tls; "
                "use all of the address in the server's --address-file"
            )
        # gRPC closes the connection without a word, as a cut does, so once proves nothing.
        if all(_is_turned_away(route, trust) for _ in range(3)):
            return _unwelcome(route, trust)
    except ssl.SSLCertVerificationError as error:
        return _distrust(route, error)
    except OSError as error:
        return _plaintext(route, error) if trust else None
    return None


def _is_turned_away(route: Route, trust: Trust) -> bool:
    """Whether the server asks for a client certificate, and then closes the connection."""
    context, messages = trust.context(), []
    # The only way in which `ssl` tells of such a request.
    context._msg_callback = lambda *about: messages.append(about[3:5])  # type: ignore[attr-defined]
    try:
        with _handshake(route, context, trust.name, _DIAGNOSIS_SECONDS) as connection:
            connection.sendall(_HTTP2_GREETING)
            return not connection.recv(1) and _CERTIFICATE_REQUEST in messages
    except (ssl.SSLCertVerificationError, TimeoutError):
        raise
    except OSError:
        if _CERTIFICATE_REQUEST not in messages:
            raise
        return True


def _unwelcome(route: Route, trust: Trust) -> errors.Error:
    if trust.identity is None:
        return errors.Unauthenticated(
            f"{_server(route)} requires a client certificate; set {CERTIFICATE_VARIABLE} and "
            f"{KEY_VARIABLE}"
        )
    own = trust.identity.chain[0]
    return errors.Unauthenticated(
        f"{_server(route)} refused the client certificate in {CERTIFICATE_VARIABLE}, which is from "
        f"{own.issuer.rfc4514_string()!r} and valid from {own.not_valid_before_utc:%F} to "
        f"{own.not_valid_after_utc:%F}; it must be from an authority in the server's "
        "--tls-client-ca, and for client authentication"
    )


@functools.lru_cache(64)
def _pinned_root(pin: str) -> bytes:
    return pem.encode([pins.root_for(pin)])


def _pinned_certificate(route: Route, seconds: float) -> x509.Certificate:
    pin = route.address.pin
    with _fetched_lock:
        certificate = _fetched.get(pin)
    if certificate is not None:
        return certificate
    try:
        certificate = _shown_certificate(route, seconds)
    except OSError as error:
        raise _plaintext(route, error) or route.unreachable(error.strerror or str(error)) from None
    if certificate is None or pins.of_certificate(certificate) != pin:
        raise _wrong_pin(route)
    with _fetched_lock:
        _fetched[pin] = certificate
    return certificate


def _shown_certificate(route: Route, seconds: float) -> x509.Certificate | None:
    """Unchecked. None if it cannot be read."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    if (identity := _identity()) is not None:  # a TLS 1.2 proxy may insist on it at once
        identity.load_into(context)
    with _handshake(route, context, _expected_name(route.address), seconds) as connection:
        data = connection.getpeercert(binary_form=True) or b""
    try:
        certificate = x509.load_der_x509_certificate(data)
        certificate.public_key(), pem.names(certificate)
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension):
        return None
    return certificate


@contextlib.contextmanager
def _handshake(
    route: Route, context: ssl.SSLContext, name: str, seconds: float
) -> Iterator[ssl.SSLSocket]:
    context.set_alpn_protocols(["h2"])
    with route.connect(seconds) as plain, context.wrap_socket(plain, server_hostname=name) as tls:
        yield tls


def _distrust(route: Route, error: ssl.SSLCertVerificationError) -> errors.Error | None:
    address, server = route.address, _server(route)
    if address.pin.startswith(HASH_PIN_PREFIX):
        with _fetched_lock:
            known = _fetched.pop(address.pin, None)
        try:
            if _pinned_certificate(route, _DIAGNOSIS_SECONDS) != known:
                return errors.Unavailable(f"{server} has just renewed its certificate; try again")
        except errors.Error as cause:
            return cause
    elif address.pin:
        return _wrong_pin(route)
    if error.verify_code in _OUT_OF_DATE:
        advice = "renew it, or set this machine's clock"
    elif error.verify_code in _OTHER_HOST:
        advice = "if the address is a tunnel's, end it with ?tls=NAME to name the real host"
    elif address.pin:
        advice = "the pin is right, so the server needs another certificate"
    else:
        advice = (
            "the address has no pin (?pin=...); use all of the address in the server's "
            f"--address-file, or put the certificate's authority in {CA_VARIABLE}"
        )
    return errors.Unauthenticated(
        f"cannot trust the certificate of {server} ({error.verify_message.rstrip('.')}): {advice}"
    )


def _plaintext(route: Route, error: OSError) -> errors.Error | None:
    """The error for a server that has no TLS, if that is why a handshake failed."""
    if isinstance(error, TimeoutError | ConnectionRefusedError) or not _speaks_plainly(route):
        return None
    if route.address.asks_for_tls:
        cause = "but the address asks for it; use the address in the server's --address-file"
    else:
        cause = (
            "and a token must not cross a network unencrypted; if this one is safe, set "
            f"{PLAINTEXT_VARIABLE}=1"
        )
    return errors.FailedPrecondition(f"{_server(route)} does not speak TLS, {cause}")


def _speaks_plainly(route: Route) -> bool:
    """Whether unencrypted HTTP/2 gets its answer: a SETTINGS frame, whose fourth byte is 4."""
    with contextlib.suppress(OSError), route.connect(_DIAGNOSIS_SECONDS) as connection:
        connection.sendall(_HTTP2_GREETING)
        return connection.recv(4).startswith(b"\4", 3)
    return False


def _wrong_pin(route: Route) -> errors.Error:
    return errors.Unauthenticated(
        f"the certificate of {_server(route)} does not match the address's pin, so the token was "
        "not sent. Either the server has a new key, and its --address-file a new address, or "
        "something else answers in its place"
    )


def _server(route: Route) -> str:
    return f"the Outboard server at {route.address}"


def _expected_name(address: Address) -> str:
    return address.tls_name or address.host.partition("%")[0] or "localhost"


def _identity() -> pem.Identity | None:
    certificate, key = _path_in(CERTIFICATE_VARIABLE), _path_in(KEY_VARIABLE)
    if certificate is None:
        if key is not None:
            raise errors.InvalidArgument(f"{KEY_VARIABLE} needs {CERTIFICATE_VARIABLE} too")
        return None
    with _naming(f"{CERTIFICATE_VARIABLE} and {KEY_VARIABLE}"):
        return pem.read_identity(certificate, key)


def _path_in(variable: str) -> Path | None:
    text = os.environ.get(variable, "").strip()
    return Path(text).expanduser() if text else None


@contextlib.contextmanager
def _naming(variables: str) -> Iterator[None]:
    try:
        yield
    except errors.InvalidArgument as error:
        raise errors.InvalidArgument(f"check {variables}: {error}") from None
