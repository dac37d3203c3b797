"""Addresses as people type and paste them, and finding a local server's token."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outboard.wire import endpoint
from outboard.wire.routes import Route
from outboard_proto import addresses, discovery, errors
from outboard_proto.addresses import Address

PIN = "Aa0_-" * 8 + "bcde"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("127.0.0.1:7410", Address("127.0.0.1", 7410)),
        ("outboard://t0k@LocalHost:1/", Address("localhost", 1, token="t0k")),
        ("OUTBOARD://[::1]:80", Address("::1", 80)),
        ('\ufeff "outboard://t0k@gpu-1.lab:65535"\r\n', Address("gpu-1.lab", 65535, token="t0k")),
        ("'t0k@localhost:5'\u00a0", Address("localhost", 5, token="t0k")),
        ("unix:/run/a b@c", Address(path="/run/a b@c")),
        ("unix:///run/x", Address(path="/run/x")),
        ("outboard://t0k@unix:/run/a%20b%40c", Address(path="/run/a b@c", token="t0k")),
        (f"outboard://t0k@[::1]:5/?PIN={PIN}\n", Address("::1", 5, token="t0k", pin=PIN)),
        (f"h:5?pin=SHA256%3A{'aB' * 32}", Address("h", 5, pin="sha256:" + "ab" * 32)),
        (f"outboard://unix:/run/a%3Fb?pin={PIN}", Address(path="/run/a?b", pin=PIN)),
        ("h:5?tls", Address("h", 5, tls_name="")),
        ("localhost:5?tls=GPU.example", Address("localhost", 5, tls_name="gpu.example")),
        ("localhost:5?tls=fd00::1", Address("localhost", 5, tls_name="fd00::1")),
    ],
)
def test_forms(text, expected):
    assert addresses.parse(text) == expected
    assert addresses.parse(expected.with_secret()) == expected
    assert "t0k" not in f"{expected} {expected!r}"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("outboard://s3cret", "does not end in a port"),
        ("s3cret@host:", "does not end in a port"),
        ("s3cret@host:70000", "ports end at 65535"),
        ("s3cret@::1:7410", "brackets"),
        ("s3cret@:7410", "no valid host"),
        ("http://s3cret@host:1", "no scheme but outboard://"),
        ("s3cret@host :1", "space"),
        ("outboard://s3cret@host:1\noutboard://s3cret@host:2", "no spaces"),
        ("s3cret@host:1?x=s3cret", "options"),
        ("s3cret@host:1?plaintext", "options"),
        ("s3cret@host:1?pin=s3cret", "pin is damaged or cut short: it has 6 characters"),
        ("s3cret@host:1?pin=", "pin is damaged"),
        (f"s3cret@host:1?pin={PIN[:20]}\n{PIN[20:]}", "second line"),
        ("s3cret@host:1?tls=false", "no switch"),
        ("s3cret@host:1?tls=s3cret..a", "no valid host"),
        ("unix:\udc80", "not valid UTF-8"),
        ("unix:~s3cret/x", "unknown user"),
        ("unix:", "no usable path"),
    ],
)
def test_refusals_name_the_cause_and_never_the_token(text, cause):
    with pytest.raises(errors.InvalidArgument, match=cause) as raised:
        addresses.parse(text)
    assert "s3cret" not in str(raised.value)


PIECES = [*":/@?[]%~= \0.1a\udc80", "unix:", "outboard://", "::1", "a:1", "?tls", "?pin=", PIN]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_is_an_address_or_a_clear_error(text):
    try:
        address = addresses.parse(text)
    except errors.InvalidArgument:
        return
    assert addresses.parse(address.with_secret()) == address


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("OUTBOARD_TOKEN", raising=False)
    return tmp_path


def test_a_token_is_found_only_for_its_own_port_while_its_server_runs(home):
    with discovery.announce(Address("127.0.0.1", 5, token="t0k")):
        assert endpoint.resolve("localhost:5").token == "t0k"
        assert endpoint.resolve("localhost:6").token == ""
        (file,) = home.rglob("*.address")
        assert file.stat().st_mode & 0o777 == 0o600
        left_by_a_crash = file.read_text()
    file.write_text(left_by_a_crash)
    assert endpoint.resolve("localhost:5").token == ""
    assert not file.exists()


def test_a_server_for_other_machines_is_found_by_any_of_its_names(home):
    server = Address("gpu.invalid", 443, token="t0k", pin=PIN, shortcut=Address("0.0.0.0", 5))
    with discovery.announce(server):
        for name in ("localhost:5", "[::1]:5", "0.0.0.0:5", "gpu.invalid:443"):
            assert endpoint.resolve(name) == server
        assert endpoint.resolve(f"localhost:5?pin={PIN[::-1]}").pin == PIN[::-1]
        assert endpoint.resolve("other.invalid:5").token == ""
    assert server.with_secret() == f"outboard://t0k@gpu.invalid:443?pin={PIN}"


@pytest.mark.parametrize(
    ("text", "allowed", "is_encrypted"),
    [
        ("localhost:5", "", False),
        ("unix:/run/x", "", False),
        ("localhost:5?tls", "", True),
        ("192.0.2.1:5", "", True),
        ("192.0.2.1:5", "0", True),
        ("192.0.2.1:5", " True", False),
        (f"192.0.2.1:5?pin={PIN}", "1", True),
    ],
)
def test_only_the_clients_own_word_lets_a_token_leave_unencrypted(
    text, allowed, is_encrypted, monkeypatch
):
    monkeypatch.setenv("OUTBOARD_ALLOW_PLAINTEXT", allowed)
    assert Route(addresses.parse(text)).is_encrypted == is_encrypted  # which connects to nothing
