"""Connections that never become a session are few and short-lived."""

import contextlib
import socket
import ssl

import pytest

from outboard.wire.channel import Channel
from outboard.wire.connection import ConnectionEnded
from outboard_proto import addresses, errors
from outboard_server.transport import grpc_listener
from proxy import Proxy
from servers import eventually

GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"
SETTINGS_SEEN = b"\0\0\0\4\1\0\0\0\0"


def connect(server, tls=False):
    connection = socket.create_connection((server.address.host, server.address.port), 60)
    if not tls:
        return connection
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    return context.wrap_socket(connection)


def read_to_end(connection):
    """Raises TimeoutError if the server keeps it open."""
    with connection, contextlib.suppress(ConnectionError, ssl.SSLError):
        while connection.recv(4096):
            pass


def frames(connection):
    """The kind and payload of each HTTP/2 frame, until the server closes. Answers pings."""
    with connection, connection.makefile("rb") as stream, contextlib.suppress(ConnectionError):
        while header := stream.read(9):
            payload = stream.read(int.from_bytes(header[:3]))
            if header[3:5] == b"\6\0":
                connection.sendall(header[:4] + b"\1" + header[5:] + payload)
            yield header[3], payload


def is_open(server):
    try:
        return server.knock()
    except errors.Unavailable:
        return False


def test_unfinished_handshakes_are_closed(door, monkeypatch):
    monkeypatch.setattr(grpc_listener, "HANDSHAKE_SECONDS", 1)
    plain, encrypted = door(), door(tls=True)
    waiting = [connect(plain), connect(encrypted), connect(encrypted), connect(encrypted, tls=True)]
    waiting[2].sendall(b"\x16\3\1\2\0\1")  # the start of a ClientHello
    for connection in waiting:
        read_to_end(connection)
    assert plain.knock() and encrypted.knock()


def test_a_connection_that_makes_no_call_is_closed(door, monkeypatch):
    monkeypatch.setattr(grpc_listener, "IDLE_SECONDS", 0.2)
    connection = connect(door())
    connection.sendall(GREETING + SETTINGS_SEEN)
    assert any(kind == 7 and b"idle" in said for kind, said in list(frames(connection)))


def test_an_old_connection_is_closed_unless_it_carries_a_session(door, monkeypatch):
    monkeypatch.setattr(grpc_listener, "AGE_SECONDS", 0.2)
    server = door()
    with contextlib.closing(Channel(server.address)) as channel:
        session = channel.open_session()
        echoes = session.read()
        for word in (b"young", b"old", b"older"):
            session.write(word)
            assert next(echoes) == word
            stranger = connect(server)
            stranger.sendall(GREETING + SETTINGS_SEEN)
            assert any(kind == 7 and b"max_age" in said for kind, said in list(frames(stranger)))
        session.cancel()
        echoes.close()


@pytest.mark.parametrize("tls", [False, True])
def test_the_number_is_bounded_and_failed_handshakes_give_their_places_back(door, monkeypatch, tls):
    monkeypatch.setattr(grpc_listener, "MAX_CONNECTIONS", 3)
    server = door(tls=tls)
    for garbage in [b"", b"GET / HTTP/1.1\r\n\r\n" * 2] * 2:
        crowd = [connect(server) for _ in range(6)]
        while is_open(server):  # an earlier connection's place came free only now
            assert len(crowd) < 30
            crowd += [connect(server) for _ in range(3)]
        for connection in crowd:
            with connection, contextlib.suppress(ConnectionError):
                connection.sendall(garbage)
        eventually(lambda: is_open(server))


def test_a_silent_client_is_dropped_soon_only_if_it_could_resume(door, monkeypatch):
    monkeypatch.setattr(grpc_listener, "PING_SECONDS", 0.2)
    patient, quick = door(resume_grace=0), door()
    with Proxy(patient.address.with_secret()) as kept, Proxy(quick.address.with_secret()) as lost:
        channels = [Channel(addresses.parse(proxy.address)) for proxy in (kept, lost)]
        calls = [channel.open_session() for channel in channels]
        echoes = [call.read() for call in calls]
        for call, echo, proxy in zip(calls, echoes, (kept, lost), strict=True):
            call.write(b"awake")
            assert next(echo) == b"awake"
            proxy.stall()
        eventually(lambda: quick.sessions_ended)
        assert not patient.sessions_ended
        for channel, call, echo in zip(channels, calls, echoes, strict=True):
            call.cancel()
            echo.close()
            channel.close()


@pytest.mark.parametrize(
    ("ending", "kind", "message"),
    [
        (errors.Cancelled, errors.Unavailable, "cannot use {}: it broke off the call (WHY)"),
        (errors.NotFound, errors.NotFound, "{} says: WHY"),
    ],
)
def test_a_failed_call_names_the_server_and_the_whole_cause(door, ending, kind, message):
    why = "no; last error: none"
    with contextlib.closing(Channel(door().address)) as channel:
        error = channel.explain(ConnectionEnded(ending.code, why))
    assert (type(error), str(error)) == (kind, message.format(channel.route).replace("WHY", why))
