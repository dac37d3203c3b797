"""Certificates as an operator would bring them."""

import dataclasses
import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from outboard_proto import pem


@dataclasses.dataclass
class Issued:
    chain: list
    key: object
    certificate_file: Path
    key_file: Path


def issue(stem, *hosts, by=None, key=None, days=(-1, 90), is_authority=False):
    """Write STEM.crt, with every issuer but the root, and STEM.key. With no `by`, self-signed."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, stem.name)])
    issuer, signer = (by.chain[0].subject, by.key) if by else (subject, key)
    first, last = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(day) for day in days)
    extensions = [
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ]
    if hosts:
        extensions.append(x509.SubjectAlternativeName(map(_name, hosts)))
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), first, last
    ).add_extension(x509.BasicConstraints(is_authority, None), critical=True)
    if is_authority:
        builder = builder.add_extension(x509.KeyUsage(True, *[False] * 4, True, *[False] * 3), True)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    issuers = [each for each in (by.chain if by else ()) if each.issuer != each.subject]
    issued = Issued(
        [builder.sign(signer, hashes.SHA256()), *issuers],
        key,
        stem.with_suffix(".crt"),
        stem.with_suffix(".key"),
    )
    issued.certificate_file.write_bytes(pem.encode(issued.chain))
    issued.key_file.write_bytes(pem.encode_key(key))
    return issued


def _name(host):
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
