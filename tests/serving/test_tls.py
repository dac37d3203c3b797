"""Which servers a client trusts, which clients a server admits, and what each is told otherwise."""

import contextlib
import datetime
import re
import select
import socket
import ssl
import threading

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from authorities import issue
from outboard.wire import trust
from outboard.wire.routes import Route
from outboard_proto import errors, pins
from outboard_proto.addresses import Address

OTHER_PINS = [pins.of_key(pins.new_key().public_key()), "sha256:" + "0" * 64]


@pytest.fixture
def root(tmp_path):
    return issue(tmp_path / "root", is_authority=True)


def files(issued):
    return {"tls_cert": issued.certificate_file, "tls_key": issued.key_file}


def shown_certificate(address):
    return x509.load_pem_x509_certificate(
        ssl.get_server_certificate((address.host, address.port)).encode()
    )


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "unix:{}/socket"])
def test_the_servers_own_certificate_needs_no_connection_to_fetch_it(
    door, tmp_path, monkeypatch, listen
):
    server = door(listen.format(tmp_path), tls=True)
    assert re.fullmatch(r"[\w:/@.?=%-]+\n", server.settings.address_file.read_text())
    monkeypatch.delattr(Route, "connect")
    assert server.knock()
    assert server.tokens_seen == ["Bearer s3cret"]


def test_the_pin_lasts_under_any_host_and_any_clock(door, tmp_path):
    first, second = door(tls=True), door(tls=True)
    assert first.knock(host="localhost", port=second.address.port)
    assert (first.tokens_seen, second.tokens_seen) == ([], ["Bearer s3cret"])
    assert (tmp_path / "tls-key.pem").stat().st_mode & 0o777 == 0o600
    certificate = shown_certificate(first.address)
    assert certificate.not_valid_before_utc < datetime.datetime.fromtimestamp(0, datetime.UTC)
    assert certificate.not_valid_after_utc.year == 9999


def test_a_plain_socket_can_follow_the_same_rules(door, tmp_path, root):
    operators = issue(tmp_path / "leaf", "gpu.test", by=root)
    for server in (door(tls=True), door(**files(operators))):
        route = Route(server.address)
        rules = trust.trust_for(route, 30)
        context = rules.context()
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        with context.wrap_socket(route.connect(30), server_hostname=rules.name) as connection:
            assert connection.version() == "TLSv1.3"


@pytest.mark.parametrize("pin", OTHER_PINS, ids=["key", "hash"])
def test_a_wrong_pin_is_final_and_no_token_is_sent(door, pin):
    server = door(tls=True)
    with pytest.raises(errors.Unauthenticated, match="does not match the address's pin") as raised:
        server.knock(pin=pin)
    assert server.tokens_seen == []
    assert "s3cret" not in str(raised.value)


def test_every_mistyped_pin_is_refused(door):
    server = door(tls=True)
    pin = server.address.pin
    for index in range(0, len(pin), 3):
        mistyped = pin[:index] + ("B" if pin[index] == "A" else "A") + pin[index + 1 :]
        with pytest.raises((errors.Unauthenticated, errors.InvalidArgument), match="pin"):
            server.knock(pin=mistyped)
    assert server.tokens_seen == []


def test_a_copy_of_the_certificate_is_no_use_without_its_key(door, tmp_path):
    real = door(tls=True)
    lookalike = pins.self_signed(pins.new_key())
    (tmp_path / "other.pem").write_bytes(
        lookalike.key_pem + lookalike.chain_pem + (tmp_path / "tls-cert.pem").read_bytes()
    )
    other = door(tls_cert=tmp_path / "other.pem")
    with pytest.raises(errors.Unauthenticated, match="does not match the address's pin"):
        real.knock(port=other.address.port)
    assert other.tokens_seen == []


def test_a_missing_pin(door):
    server = door(tls=True)
    with pytest.raises(errors.FailedPrecondition, match="speaks TLS, but the address has no pin"):
        server.knock(pin="")
    with pytest.raises(errors.Unauthenticated, match=r"cannot trust .* the address has no pin"):
        server.knock(pin="", tls_name="")
    assert server.tokens_seen == []


@pytest.mark.parametrize("option", [{"tls_name": ""}, *({"pin": pin} for pin in OTHER_PINS)])
def test_tls_against_plaintext(door, option):
    server = door()
    with pytest.raises(errors.FailedPrecondition, match="does not speak TLS, but the address"):
        server.knock(**option)
    assert server.tokens_seen == []


def test_plaintext_beyond_loopback_needs_the_clients_word(door, monkeypatch):
    server = door()
    monkeypatch.setattr(Address, "is_local", False)
    with pytest.raises(errors.FailedPrecondition, match="set OUTBOARD_ALLOW_PLAINTEXT=1"):
        server.knock()
    assert server.tokens_seen == []
    monkeypatch.setenv("OUTBOARD_ALLOW_PLAINTEXT", "1")
    assert server.knock()


@pytest.mark.parametrize("option", [{}, {"tls_name": ""}, *({"pin": pin} for pin in OTHER_PINS)])
def test_a_closed_port_is_worth_trying_again(door, option):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(errors.Unavailable, match=r"cannot reach .*refused"):
            door().knock(port=reserved.getsockname()[1], **option)


@contextlib.contextmanager
def cutting(address, limit):
    """A port that leads to the server, and cuts each connection after `limit` bytes of answer."""

    def relay(near):
        with near, socket.create_connection((address.host, address.port)) as far:
            left = limit
            while left:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(left if source is far else 4096)):
                    break
                (near if source is far else far).sendall(data)
                left -= len(data) if source is far else 0

    def accept():
        while select.select([listener, stop], [], [])[0] == [listener]:
            with contextlib.suppress(OSError):
                relay(listener.accept()[0])

    stop, stopper = socket.socketpair()
    with stop, socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=accept)).start()
        with stopper:
            yield listener.getsockname()[1]
        thread.join()


@pytest.mark.parametrize("limit", [0, 3, 200, 700])
def test_a_cut_in_the_handshake_is_worth_trying_again(door, tmp_path, root, limit):
    operators = issue(
        tmp_path / "leaf", "gpu.test", by=root, key=rsa.generate_private_key(65537, 2048)
    )
    for server in (door(tls=True), door(**files(operators))):
        with cutting(server.address, limit) as port, pytest.raises(errors.Unavailable):
            server.knock(port=port)


@pytest.mark.parametrize(
    ("host", "make_key"),
    [
        ("gpu.test", lambda: rsa.generate_private_key(65537, 2048)),
        ("*.lab.test", lambda: ec.generate_private_key(ec.SECP384R1())),
        ("192.0.2.1", pins.new_key),
        ("2001:db8::1", pins.new_key),
    ],
)
@pytest.mark.parametrize("is_self_signed", [True, False])
def test_an_operators_certificate_is_pinned_whatever_its_name(
    door, tmp_path, root, host, make_key, is_self_signed
):
    leaf = issue(tmp_path / "leaf", host, key=make_key(), by=None if is_self_signed else root)
    server = door(**files(leaf))
    assert server.address.pin.startswith("sha256:")
    assert server.knock()
    assert shown_certificate(server.address) == leaf.chain[0]
    assert not (tmp_path / "tls-key.pem").exists()


def test_a_pinned_certificate_is_remembered_and_its_authority_is_not_trusted(
    door, tmp_path, root, monkeypatch
):
    server = door(**files(issue(tmp_path / "leaf", "gpu.test", by=root)))
    sibling = door(**files(issue(tmp_path / "sibling", "gpu.test", by=root)))
    monkeypatch.setenv("OUTBOARD_CA_FILE", str(root.certificate_file))
    assert server.knock()
    with monkeypatch.context() as patch:
        patch.delattr(Route, "connect")
        assert server.knock()
    with pytest.raises(errors.Unauthenticated, match="does not match the address's pin"):
        server.knock(port=sibling.address.port)
    assert sibling.tokens_seen == []


def test_with_no_pin_the_chain_and_the_host_are_checked(door, tmp_path, root, monkeypatch):
    middle = issue(tmp_path / "middle", by=root, is_authority=True)
    server = door(**files(issue(tmp_path / "leaf", "gpu.test", "127.0.0.1", by=middle)))
    with pytest.raises(errors.Unauthenticated, match="authority in OUTBOARD_CA_FILE"):
        server.knock(pin="", tls_name="")
    monkeypatch.setenv("OUTBOARD_CA_FILE", str(root.certificate_file))
    with pytest.raises(errors.Unauthenticated, match=r"not valid for 'localhost'.*\?tls=NAME"):
        server.knock(host="localhost", pin="", tls_name="")
    assert server.tokens_seen == []
    assert server.knock(pin="", tls_name="")
    assert server.knock(host="localhost", pin="", tls_name="gpu.test")


def test_a_publicly_trusted_certificate_gets_a_name_and_survives_a_new_key(
    door, tmp_path, root, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(root.certificate_file))
    server = door(**files(issue(tmp_path / "leaf", "gpu.test", by=root)))
    before = server.address
    assert before.with_secret().endswith("?tls=gpu.test")
    assert server.knock()
    renewed = issue(tmp_path / "leaf", "gpu.test", by=root)
    assert server.knock()
    assert (shown_certificate(before), server.address) == (renewed.chain[0], before)


def test_renewing_a_pinned_certificate(door, tmp_path, caplog):
    first = issue(tmp_path / "leaf", "gpu.test")
    server = door(**files(first))
    pin = server.address.pin
    assert server.knock()

    renewed = issue(tmp_path / "leaf", "gpu.test", key=first.key)
    with contextlib.suppress(errors.Unavailable):  # once, if it remembers the old one
        server.knock()
    assert server.knock(pin=pin)

    renewed.key_file.write_bytes(issue(tmp_path / "next", "gpu.test").key_file.read_bytes())
    assert server.knock(pin=pin)
    assert "keeping the certificate that is in use: the key in" in caplog.text

    (tmp_path / "next.crt").replace(renewed.certificate_file)
    with pytest.raises(errors.Unauthenticated, match="does not match the address's pin"):
        server.knock(pin=pin)
    assert "addresses with the old pin no longer work" in caplog.text
    assert server.knock()
    assert "s3cret" not in caplog.text


def test_a_certificate_that_is_not_valid_yet(door, tmp_path, caplog):
    server = door(**files(issue(tmp_path / "leaf", "gpu.test", days=(1, 90))))
    assert "is not valid until" in caplog.text
    with pytest.raises(errors.Unauthenticated, match=r"not yet valid.*clock"):
        server.knock()


def test_client_certificates(door, tmp_path, root, monkeypatch):
    server = door(tls_client_ca=root.certificate_file)

    def knock_as(issued):
        monkeypatch.setenv("OUTBOARD_CLIENT_CERT", str(issued.certificate_file))
        monkeypatch.setenv("OUTBOARD_CLIENT_KEY", str(issued.key_file))
        return server.knock()

    with pytest.raises(errors.Unauthenticated, match="requires a client certificate; set OUTBOARD"):
        server.knock()
    for bad in (issue(tmp_path / "stranger"), issue(tmp_path / "old", by=root, days=(-9, -1))):
        with pytest.raises(errors.Unauthenticated, match="refused the client certificate"):
            knock_as(bad)
    assert server.tokens_seen == []
    middle = issue(tmp_path / "middle", by=root, is_authority=True)
    assert knock_as(issue(tmp_path / "client", by=middle))
    monkeypatch.setenv("OUTBOARD_CLIENT_KEY", str(root.key_file))
    with pytest.raises(errors.InvalidArgument, match=r"OUTBOARD_CLIENT_KEY: .* does not belong"):
        server.knock()
