"""Who gets in at a lane's socket, and what the others can hold open."""

import contextlib
import mmap
import os
import socket
import types

import pytest

from authorities import issue
from outboard.wire import transport_dialing, trust
from outboard.wire.routes import Route
from outboard_proto import addresses, errors, transports
from outboard_proto.framing import Parts
from outboard_server.access.certificates import Certificates
from outboard_server.settings import Settings
from outboard_server.transport import grpc_listener, socket_listeners
from servers import LANES, TRANSPORT, eventually

needs_local = pytest.mark.skipif("local" not in LANES, reason="needs memfds")


@pytest.fixture
def doors(tmp_path):
    """Opens them beside a plain socket that stands for gRPC's. Keywords are Settings."""

    def open_doors(**choices):
        front = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        call = stack.enter_context(socket.create_connection(front.getsockname()))
        bound = addresses.Address(*front.getsockname())
        settings = Settings(bound, tmp_path, **choices)
        certificates = Certificates(settings) if settings.uses_tls else None
        opened = socket_listeners.SocketListeners(bound, 0, certificates)
        stack.callback(opened.close)
        route = Route(certificates.vouch(bound) if certificates else bound)
        attached, endings = [], []

        def offer():
            peer = "ipv4:{}:{}".format(*call.getsockname())
            return opened.offer(LANES, peer, attached.append, endings.append)

        def dial(offer, name):
            rules = trust.trust_for(route, 10) if certificates else None
            channel = types.SimpleNamespace(route=route, trust=rules)
            return transport_dialing.open_transport(channel, offer, [name])

        return types.SimpleNamespace(offer=offer, dial=dial, attached=attached, endings=endings)

    with contextlib.ExitStack() as stack:
        yield open_doors


def test_a_ticket_is_good_for_one_lane_once_while_its_call_lasts(doors, lane):
    server = doors()
    used, late, forged, swapped = (server.offer() for _ in range(4))
    client = server.dial(used, lane)
    client.send(b"hello")
    assert server.attached[0].receive() == b"hello"
    server.endings[1]()
    forged.tickets[lane] = bytes(transports.SECRET_BYTES)
    swapped.tickets[lane] = swapped.tickets["tcp" if lane == "local" else "local"].ljust(32)
    for offer, name in [(late, lane), (forged, lane), (swapped, lane), *((used, n) for n in LANES)]:
        with pytest.raises(errors.Unavailable, match="the ticket was refused"):
            server.dial(offer, name)
    assert len(server.attached) == 1


def test_the_client_wants_the_servers_proof(doors, lane):
    server = doors()
    offer = server.offer()
    offer.proof = bytes(transports.SECRET_BYTES)
    with pytest.raises(errors.Unavailable, match="something else answers"):
        server.dial(offer, lane)


@pytest.mark.skipif(TRANSPORT in LANES, reason="every client has a detour")
@pytest.mark.parametrize("sign", ["client", "port", "hosts"])
def test_any_sign_of_a_forward_keeps_the_client_off_the_lanes(doors, lane, sign):
    server = doors()
    offer = server.offer()
    if sign == "hosts":
        offer.hosts[:] = ["127.0.0.2"]
    else:
        setattr(offer, sign, {"client": "127.0.0.1:1", "port": 1}[sign])
    with pytest.raises(errors.Unavailable, match="a proxy, a tunnel or address translation"):
        server.dial(offer, lane)
    assert not server.attached


def test_tcp_checks_both_certificates(doors, tmp_path, monkeypatch):
    root = issue(tmp_path / "root", is_authority=True)
    server = doors(tls_client_ca=root.certificate_file)
    offer = server.offer()

    def dial_as(issued):
        monkeypatch.setenv("OUTBOARD_CLIENT_CERT", str(issued.certificate_file) if issued else "")
        monkeypatch.setenv("OUTBOARD_CLIENT_KEY", str(issued.key_file) if issued else "")
        return server.dial(offer, "tcp")

    for bad in (
        None,
        issue(tmp_path / "stranger"),
        issue(tmp_path / "old", by=root, days=(-9, -1)),
    ):
        with pytest.raises(errors.Unavailable):
            dial_as(bad)
    with socket.create_connection(("127.0.0.1", offer.tcp_port)) as plain:
        plain.sendall(offer.tickets["tcp"])
        with contextlib.suppress(ConnectionError):
            assert transports.read_secret(plain) != offer.proof
    good = issue(tmp_path / "client", by=root)
    with monkeypatch.context() as patch, pytest.raises(errors.Unavailable, match="verify failed"):
        patch.setattr(trust, "_pinned_root", lambda pin: root.certificate_file.read_bytes())
        dial_as(good)
    assert not server.attached
    assert dial_as(good).socket.version() == "TLSv1.3"


@pytest.mark.parametrize("tls", [False, True])
def test_unfinished_handshakes_are_few_and_short(doors, monkeypatch, tls):
    monkeypatch.setattr(socket_listeners, "MAX_HANDSHAKES", 3)
    for seconds, closed in ((60, 3), (0.5, 6)):
        monkeypatch.setattr(grpc_listener, "HANDSHAKE_SECONDS", seconds)
        server = doors(tls=tls)
        offer = server.offer()
        with contextlib.ExitStack() as stack:
            place = "127.0.0.1", offer.tcp_port
            crowd = [stack.enter_context(socket.create_connection(place, 30)) for _ in range(6)]
            if seconds == 60:
                server.dial(offer, "tcp")
            assert [each.recv(1) for each in crowd[:closed]] == [b""] * closed


@needs_local
def test_a_segment_is_one_clients_alone_and_keeps_its_size(doors):
    server, segments = doors(), []
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            offer = server.offer()
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect("\0" + offer.local_name)
            connection.sendall(offer.tickets["local"])
            segments += socket.recv_fds(connection, 32, 1)[1]
            stack.callback(os.close, segments[-1])
        for size in (0, 2 * transports.SEGMENT_BYTES):
            with pytest.raises(PermissionError):
                os.ftruncate(segments[0], size)
        ours, theirs = (stack.enter_context(mmap.mmap(each, 0)) for each in segments)
        ours[:] = b"\xff" * len(ours)
        assert theirs[:] == bytes(len(theirs))
        eventually(lambda: len(server.attached) == 2)
        server.attached[0].send(Parts(b"", memoryview(b"every slot looks taken")))
        assert ours[:] == b"\xff" * len(ours)
