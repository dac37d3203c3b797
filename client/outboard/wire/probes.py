"""Short connections that only look at how a server speaks TLS. None carries a token."""

from __future__ import annotations

import contextlib
import ssl
from collections.abc import Iterator

from cryptography import x509

from outboard.wire.routes import PLAINTEXT_VARIABLE, WHOLE_ADDRESS, Route
from outboard_proto import errors, pem

SECONDS = 3

_CERTIFICATE_REQUEST = (22, 13)  # the record's type, and the message's
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


def shown_certificate(
    route: Route, identity: pem.Identity | None, seconds: float
) -> x509.Certificate | None:
    """Unchecked; None if it cannot be read. Raises OSError."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    if identity is not None:  # a proxy with TLS 1.2 may finish no handshake without it
        identity.load_into(context)
    with _handshake(route, context, route.name, seconds) as sock:
        data = sock.getpeercert(binary_form=True) or b""
    try:
        return pem.parsed(x509.load_der_x509_certificate(data))
    except pem.DAMAGE:
        return None


def is_turned_away(route: Route, context: ssl.SSLContext, name: str) -> bool:
    """Whether the server asks for a client certificate, and then closes. Raises OSError."""
    messages = []
    # The only way in which `ssl` tells of such a request.
    context._msg_callback = lambda *about: messages.append(about[3:5])  # type: ignore[attr-defined]
    try:
        with _handshake(route, context, name, SECONDS) as sock:
            sock.sendall(_HTTP2_GREETING)
            return not sock.recv(1) and _CERTIFICATE_REQUEST in messages
    except (ssl.SSLCertVerificationError, TimeoutError):
        raise
    except OSError:
        if _CERTIFICATE_REQUEST not in messages:
            raise
        return True


def lack_of_tls(route: Route, failure: OSError) -> errors.Error | None:
    """The error for a server that has no TLS, if that is why a handshake failed."""
    if isinstance(failure, TimeoutError | ConnectionRefusedError) or not _speaks_plainly(route):
        return None
    if route.address.asks_for_tls:
        cause = f"but the address asks for it; use {WHOLE_ADDRESS}"
    else:
        cause = (
            "and a token must not cross a network unencrypted; if this one is safe, set "
            f"{PLAINTEXT_VARIABLE}=1"
        )
    return errors.FailedPrecondition(f"{route} does not speak TLS, {cause}")


def _speaks_plainly(route: Route) -> bool:
    """Whether unencrypted HTTP/2 gets its answer: a SETTINGS frame, whose fourth byte is 4."""
    with contextlib.suppress(OSError), route.connect(SECONDS) as sock:
        sock.sendall(_HTTP2_GREETING)
        return sock.recv(4).startswith(b"\4", 3)
    return False


@contextlib.contextmanager
def _handshake(
    route: Route, context: ssl.SSLContext, name: str, seconds: float
) -> Iterator[ssl.SSLSocket]:
    context.set_alpn_protocols(["h2"])
    with route.connect(seconds) as plain, context.wrap_socket(plain, server_hostname=name) as tls:
        yield tls
