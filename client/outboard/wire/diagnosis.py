"""Finding out whether TLS or a proxy is why a connection failed, which gRPC does not tell."""

from __future__ import annotations

import ssl

from outboard.wire import probes, trust
from outboard.wire.proxies import TunnelRefused
from outboard.wire.routes import WHOLE_ADDRESS, Route
from outboard_proto import errors
from outboard_proto.addresses import HASH_PIN_PREFIX

# OpenSSL's X509_V_ERR_ codes.
_OUT_OF_DATE = (9, 10)
_OTHER_HOST = (62, 64)


def diagnose(route: Route, rules: trust.Trust | None) -> errors.Error | None:
    """Try again under the rules that failed, or None for plaintext. None blames the network."""
    try:
        if rules is None:
            probes.shown_certificate(route, None, probes.SECONDS)
            return errors.FailedPrecondition(
                f"{route} speaks TLS, but the address has no pin (?pin=...) or ?tls; "
                f"use {WHOLE_ADDRESS}"
            )
        # gRPC turns a client away without a word, as a cut does, so once proves nothing.
        if all(probes.is_turned_away(route, rules.context(), rules.name) for _ in range(3)):
            return _unwelcome(route, rules)
    except ssl.SSLCertVerificationError as error:
        return _distrust(route, rules, error)
    except TunnelRefused as error:
        return route.unreachable(str(error))
    except OSError as error:
        return probes.lack_of_tls(route, error) if rules else None
    return None


def _unwelcome(route: Route, rules: trust.Trust) -> errors.Error:
    if rules.identity is None:
        return errors.Unauthenticated(
            f"{route} requires a client certificate; set {trust.CERTIFICATE_VARIABLE} and "
            f"{trust.KEY_VARIABLE}"
        )
    own = rules.identity.chain[0]
    return errors.Unauthenticated(
        f"{route} refused the client certificate in {trust.CERTIFICATE_VARIABLE}, which is from "
        f"{own.issuer.rfc4514_string()!r} and valid from {own.not_valid_before_utc:%F} to "
        f"{own.not_valid_after_utc:%F}; it must be from an authority in the server's "
        "--tls-client-ca, and for client authentication"
    )


def _distrust(
    route: Route, rules: trust.Trust | None, error: ssl.SSLCertVerificationError
) -> errors.Error:
    pin = route.address.pin
    if pin.startswith(HASH_PIN_PREFIX):
        trust.forget(pin)
        try:
            if rules and trust.trust_for(route, probes.SECONDS).roots != rules.roots:
                return errors.Unavailable(f"{route} has just renewed its certificate; try again")
        except errors.Error as cause:
            return cause
    elif pin:
        return trust.wrong_pin(route)
    if error.verify_code in _OUT_OF_DATE:
        advice = "renew it, or set this machine's clock"
    elif error.verify_code in _OTHER_HOST:
        advice = "if the address is a tunnel's, end it with ?tls=NAME to name the real host"
    elif pin:
        advice = "the pin is right, so the server needs another certificate"
    else:
        advice = (
            f"the address has no pin (?pin=...); use {WHOLE_ADDRESS}, or put the certificate's "
            f"authority in {trust.CA_VARIABLE}"
        )
    return errors.Unauthenticated(
        f"cannot trust the certificate of {route} ({error.verify_message.rstrip('.')}): {advice}"
    )
