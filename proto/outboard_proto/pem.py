"""Reading certificates and private keys from PEM files."""

from __future__ import annotations

import dataclasses
import functools
import os
import ssl
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from outboard_proto.errors import InvalidArgument

PrivateKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey

DAMAGE = (ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension)

_MAX_FILE_BYTES = 4 << 20
_CURVES = ("secp256r1", "secp384r1")
_RSA_BITS = range(2048, 8193)


@dataclasses.dataclass(frozen=True)
class Identity:
    """What one end shows the other: its certificate, then that one's issuers, and its key."""

    chain: tuple[x509.Certificate, ...]
    key: PrivateKey = dataclasses.field(repr=False)

    @functools.cached_property
    def chain_pem(self) -> bytes:
        return encode(self.chain)

    @functools.cached_property
    def key_pem(self) -> bytes:
        return encode_key(self.key)

    def load_into(self, context: ssl.SSLContext) -> None:
        """`ssl` takes only paths. The key goes through a pipe, so that it touches no disk."""
        reader, writer = os.pipe()
        with os.fdopen(reader, "rb"), tempfile.NamedTemporaryFile(buffering=0) as chain:
            with os.fdopen(writer, "wb") as key:
                key.write(self.key_pem)
            chain.write(self.chain_pem)
            context.load_cert_chain(chain.name, f"/dev/fd/{reader}")


def encode(certificates: Sequence[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(serialization.Encoding.PEM) for each in certificates)


def encode_key(key: PrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def read_identity(certificate_file: Path, key_file: Path | None) -> Identity:
    """With no key file, the key is in the certificate's. The chain may be in any order."""
    certificates = _read_certificates(certificate_file)
    key_file = key_file or certificate_file
    key = read_key(key_file)
    own = [each for each in certificates if each.public_key() == key.public_key()]
    if not own:
        raise InvalidArgument(
            f"the key in {key_file} does not belong to the certificate in {certificate_file}"
        )
    return Identity((own[0], *(each for each in certificates if each != own[0])), key)


def read_roots(path: Path) -> bytes:
    """Checked by `ssl`, since public bundles hold old roots that `cryptography` objects to."""
    text = _read_certificate_file(path).decode("ascii", "ignore")
    text = "".join(f"{line.strip()}\n" for line in text.splitlines())
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError):
        raise _damaged(path) from None
    return text.encode()


def parsed(certificate: x509.Certificate) -> x509.Certificate:
    """Raise one of DAMAGE now, for the parts that are otherwise parsed when they are first used."""
    _ = certificate.public_key(), certificate.subject, certificate.issuer, names(certificate)
    return certificate


def read_key(path: Path) -> PrivateKey:
    data = _read(path, "PRIVATE KEY", "private key", "openssl pkey -inform der")
    try:
        key = serialization.load_pem_private_key(data, password=None)
    except TypeError:
        raise InvalidArgument(
            f"the key in {path} is encrypted; `openssl pkey` writes it without its password"
        ) from None
    except (ValueError, UnsupportedAlgorithm):
        raise InvalidArgument(
            f"the key in {path} is damaged, or is in a format that is not for TLS"
        ) from None
    if isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _CURVES:
        return key
    if isinstance(key, rsa.RSAPrivateKey) and key.key_size in _RSA_BITS:
        return key
    raise InvalidArgument(
        f"the key in {path} must be ECDSA on P-256 or P-384, or RSA of 2048 to 8192 bits"
    )


def names(certificate: x509.Certificate) -> list[str]:
    """The hosts that it is for."""
    try:
        listed = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        common = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        return [str(attribute.value) for attribute in common]
    addresses = listed.get_values_for_type(x509.IPAddress)
    return [*listed.get_values_for_type(x509.DNSName), *map(str, addresses)]


def some_name(certificate: x509.Certificate) -> str:
    """A host that it is good for, or nothing."""
    return next(iter(names(certificate)), "").replace("*", "outboard")


def _read_certificates(path: Path) -> list[x509.Certificate]:
    data = _read_certificate_file(path)
    try:
        certificates = list(map(parsed, x509.load_pem_x509_certificates(data)))
    except DAMAGE:
        certificates = []
    if len(certificates) < data.count(b"BEGIN CERTIFICATE-") or not certificates:
        raise _damaged(path)
    return certificates


def _damaged(path: Path) -> InvalidArgument:
    return InvalidArgument(f"a certificate in {path} is damaged or cut short")


def _read_certificate_file(path: Path) -> bytes:
    return _read(path, "CERTIFICATE", "certificate", "openssl x509 -inform der")


def _read(path: Path, label: str, what: str, converter: str) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        if "-----" in str(path):  # and so it must not be repeated
            raise InvalidArgument(f"give the path of a {what}'s file, not its contents") from None
        raise InvalidArgument(f"cannot read the {what} in {path}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise InvalidArgument(f"{path} has over {_MAX_FILE_BYTES} bytes, too many for a {what}")
    if f"{label}-----".encode() not in data:
        raise InvalidArgument(
            f"{path} holds no {what} in PEM form, which is ASCII text with a line such as "
            f"-----BEGIN {label}-----; `{converter}` converts a binary one"
        )
    return data
