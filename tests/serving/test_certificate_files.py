"""Certificates and keys as operators bring them, and as accidents leave them."""

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa

from authorities import issue
from outboard_proto import errors, pem, pins
from outboard_proto.addresses import Address, parse_place
from outboard_server.access.address_file import AddressFile
from outboard_server.access.advertising import Advertisement
from outboard_server.access.certificates import Certificates
from outboard_server.settings import Settings

PEM, DER = serialization.Encoding.PEM, serialization.Encoding.DER
PKCS8, PLAIN = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
ANYWHERE = Address("0.0.0.0", 7410)


@pytest.fixture
def leaf(tmp_path):
    root = issue(tmp_path / "root", is_authority=True)
    middle = issue(tmp_path / "middle", by=root, is_authority=True)
    return issue(tmp_path / "leaf", "gpu.test", by=middle)


def own_pin(folder):
    return Certificates(Settings(ANYWHERE, folder)).vouch(ANYWHERE).pin


def with_one_letter_changed(data, at):
    return data[:at] + (b"B" if data[at:].startswith(b"A") else b"A") + data[at + 1 :]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text.rstrip(),
        lambda text: "Bag Attributes\n  friendlyName: Zoë\n".encode("cp1252") + text + b"\n\n",
        lambda text: text.replace(b"\n", b" \n  "),
    ],
    ids=["windows", "bom", "notes", "indented"],
)
def test_files_as_editors_and_tools_save_them(leaf, saved):
    for file in (leaf.certificate_file, leaf.key_file):
        file.write_bytes(saved(file.read_bytes()))
    identity = pem.read_identity(leaf.certificate_file, leaf.key_file)
    assert list(identity.chain) == leaf.chain
    assert "PRIVATE" not in repr(identity)
    assert pem.encode(leaf.chain) in pem.read_roots(leaf.certificate_file)


def test_one_file_may_hold_everything_in_any_order(leaf):
    old_style = leaf.key.private_bytes(PEM, serialization.PrivateFormat.TraditionalOpenSSL, PLAIN)
    leaf.certificate_file.write_bytes(pem.encode(leaf.chain[::-1]) + old_style)
    assert list(pem.read_identity(leaf.certificate_file, None).chain) == leaf.chain


KEY_FAULTS = {
    "does not belong to the certificate": lambda _: pem.encode_key(pins.new_key()),
    "is encrypted": lambda leaf: leaf.key.private_bytes(
        PEM, PKCS8, serialization.BestAvailableEncryption(b"password")
    ),
    "holds no private key in PEM": lambda leaf: leaf.key.private_bytes(DER, PKCS8, PLAIN),
    "holds no private key": lambda leaf: pem.encode(leaf.chain),
    "is damaged": lambda leaf: pem.encode_key(leaf.key)[:100],
    "must be ECDSA": lambda _: pem.encode_key(ed25519.Ed25519PrivateKey.generate()),
    "RSA of 2048": lambda _: pem.encode_key(rsa.generate_private_key(65537, 1024)),
}
CERTIFICATE_FAULTS = {
    "holds no certificate": lambda _: b"",
    "holds no certificate in PEM": lambda leaf: leaf.chain[0].public_bytes(DER),
    "which is ASCII": lambda leaf: pem.encode(leaf.chain).decode().encode("utf-16"),
    "cut short": lambda leaf: pem.encode(leaf.chain)[:-100],
    "is damaged": lambda leaf: with_one_letter_changed(pem.encode(leaf.chain), 28),
    "too many for a certificate": lambda leaf: pem.encode(leaf.chain) * 5000,
}


@pytest.mark.parametrize(
    ("file", "cause", "fault"),
    [("key_file", *each) for each in KEY_FAULTS.items()]
    + [("certificate_file", *each) for each in CERTIFICATE_FAULTS.items()],
)
def test_a_bad_file_is_named_with_its_fault(leaf, file, cause, fault):
    path = getattr(leaf, file)
    path.write_bytes(fault(leaf))
    with pytest.raises(errors.InvalidArgument, match=cause) as raised:
        pem.read_identity(leaf.certificate_file, leaf.key_file)
    assert str(path) in str(raised.value)
    if file == "certificate_file":
        with pytest.raises(errors.InvalidArgument, match=cause):
            pem.read_roots(path)


def test_any_damage_is_harmless_or_a_clear_error(leaf):
    whole = pem.encode(leaf.chain[:1]) + pem.encode_key(leaf.key)
    refused = 0
    for at in range(0, len(whole), 3):
        leaf.certificate_file.write_bytes(with_one_letter_changed(whole, at))
        try:
            identity = pem.read_identity(leaf.certificate_file, None)
        except errors.InvalidArgument:
            refused += 1
        else:
            assert pins.of_certificate(identity.chain[0]) == pins.of_certificate(leaf.chain[0])
    assert refused


def test_a_key_in_place_of_its_path_is_not_repeated(leaf, tmp_path):
    text = leaf.key_file.read_text()
    with pytest.raises(errors.InvalidArgument, match="not its contents") as raised:
        pem.read_key(tmp_path / text)
    assert text.splitlines()[1] not in str(raised.value)
    with pytest.raises(errors.InvalidArgument, match="gone: No such file"):
        pem.read_key(tmp_path / "gone")


@pytest.mark.parametrize(
    ("hosts", "days", "cause"), [(["a"], (-9, -1), "expired on"), ([], (-1, 9), "names no host")]
)
def test_a_certificate_that_no_client_could_accept(tmp_path, hosts, days, cause):
    bad = issue(tmp_path / "bad", *hosts, days=days)
    settings = Settings(ANYWHERE, tmp_path, tls_cert=bad.certificate_file, tls_key=bad.key_file)
    with pytest.raises(errors.InvalidArgument, match=cause):
        Certificates(settings)


def test_damage_in_the_state_folder_never_changes_the_pin_in_silence(tmp_path):
    pin = own_pin(tmp_path)
    key, certificate = tmp_path / "tls-key.pem", tmp_path / "tls-cert.pem"
    good_key, good_certificate = key.read_bytes(), certificate.read_bytes()
    for damaged in (b"", good_certificate[:300], with_one_letter_changed(good_certificate, 40)):
        certificate.write_bytes(damaged)
        with pytest.raises(errors.FailedPrecondition, match=r"Delete tls-cert\.pem to have it"):
            own_pin(tmp_path)
        assert certificate.read_bytes() == damaged
    certificate.unlink()
    assert own_pin(tmp_path) == pin
    for damage in (lambda: key.write_bytes(good_key[:-40]), key.unlink):
        damage()
        with pytest.raises(errors.FailedPrecondition, match=r"tls-key\.pem.*Restore it"):
            own_pin(tmp_path)
    certificate.unlink()
    assert own_pin(tmp_path) != pin


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("GPU.lab ", "gpu.lab:7410"),
        ("gpu.lab:443", "gpu.lab:443"),
        ("[fd00::1]", "[fd00::1]:7410"),
    ],
)
def test_advertising_a_host_keeps_the_port_unless_it_has_one(tmp_path, text, expected):
    settings = Settings(ANYWHERE, tmp_path, advertise=parse_place(text, needs_port=False))
    assert (
        Advertisement(settings, ANYWHERE, "t0k", None, AddressFile(None)).public
        == f"outboard://{expected}"
    )
