"""Every connection goes through the proxy in `https_proxy`, and none around it."""

import base64
import contextlib
import dataclasses
import select
import socket
import socketserver
import threading

import pytest

import outboard
from authorities import issue
from outboard import doctor
from outboard.wire import proxies
from outboard_proto import addresses, errors, pins
from servers import OUTBOARD, run_command

HOST = "gpu.invalid"
"""Only the proxy knows it."""


class ConnectProxy(socketserver.ThreadingTCPServer):
    """It takes any host for loopback, and allows the `ports` that it is given."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Tunnel)
        self.place = f"127.0.0.1:{self.server_address[1]}"
        self.ports, self.asked_for, self.clients = set(), [], []
        self.credentials = None

    def cut(self):
        for client in list(self.clients):
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)


class Tunnel(socketserver.StreamRequestHandler):
    def handle(self):
        proxy, client = self.server, self.connection
        proxy.clients.append(client)
        _, target, _ = self.rfile.readline().decode().split()
        lines = iter(lambda: self.rfile.readline().decode().strip(), "")
        headers = dict(line.split(": ", 1) for line in lines)
        offered = base64.b64decode(headers.get("Proxy-Authorization", "").removeprefix("Basic "))
        proxy.asked_for.append(target)
        if proxy.credentials and offered.decode() != proxy.credentials:
            client.sendall(b"HTTP/1.1 407 Who?\r\nContent-Length: 0\r\n\r\n")
        elif (port := int(target.rpartition(":")[2])) not in proxy.ports:
            client.sendall(b"HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n")
        else:
            with socket.create_connection(("127.0.0.1", port)) as far, contextlib.suppress(OSError):
                client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
                while True:
                    source = select.select([client, far], [], [])[0][0]
                    if not (data := source.recv(1 << 16)):
                        return
                    (far if source is client else client).sendall(data)


@pytest.fixture
def unset(monkeypatch):
    for name in (*proxies.PROXY_VARIABLES, *proxies.BYPASS_VARIABLES):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def proxy(unset, monkeypatch):
    monkeypatch.setenv("OUTBOARD_TRANSPORT", "auto")
    with ConnectProxy() as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("https_proxy", f"http://{proxy.place}")
        yield proxy
        proxy.shutdown()
        proxy.cut()


def behind(proxy, server, monkeypatch):
    monkeypatch.setenv("OUTBOARD_ALLOW_PLAINTEXT", "1")
    proxy.ports.add(server.parsed.port)
    return dataclasses.replace(server.parsed, host=HOST).with_secret()


def test_a_session_goes_through_it_and_resumes_through_it(proxy, server, monkeypatch):
    with outboard.connect(behind(proxy, server, monkeypatch)) as session:
        x = session.tensor(20)
        assert (x + 1).numpy() == 21
        proxy.cut()
        assert (x + 22).numpy() == 42
        assert server.session(session.id).transport == "grpc"
    assert proxy.asked_for == [f"{HOST}:{server.parsed.port}"] * 2


def test_the_doctor_goes_through_it_and_takes_no_lane(proxy, server, monkeypatch):
    found = {}
    with contextlib.closing(doctor.examine(behind(proxy, server, monkeypatch), 60)) as findings:
        while "lane" not in found:
            finding = next(findings)
            found[finding.check] = finding
    named = f"the proxy {proxy.place} in https_proxy"
    assert found["network"].detail == f"connected to {HOST}:{server.parsed.port} through {named}"
    assert found["lane"].facts == {
        "transport": "grpc",
        "obstacles": dict.fromkeys(("local", "tcp"), f"{named} lies on the way to the server"),
    }


def test_a_forked_child_lets_go_of_the_tunnel(proxy, server, monkeypatch):
    code = """
        import os, outboard, psutil
        session = outboard.connect()
        if child := os.fork():
            os.wait()
        print(len(psutil.Process().net_connections()), flush=True)
        session.close() if child else os._exit(0)
    """
    address = behind(proxy, server, monkeypatch)
    variables = {"OUTBOARD_ALLOW_PLAINTEXT": 1, "OUTBOARD_TRANSPORT": "auto"}
    assert server.run(code, OUTBOARD_ADDRESS=address, **variables).split() == ["0", "1"]


@pytest.mark.parametrize("is_own", [True, False])
def test_tls_holds_through_it_with_a_password(proxy, door, tmp_path, monkeypatch, is_own):
    issued = issue(tmp_path / "leaf", "gpu.example")
    files = {"tls_cert": issued.certificate_file, "tls_key": issued.key_file}
    server = door(tls=True, **({} if is_own else files))
    proxy.ports.add(server.address.port)
    proxy.credentials = "ann:p@ss: /é"
    monkeypatch.setenv("https_proxy", f"http://ann:p%40ss:%20%2F%C3%A9@{proxy.place}/")
    assert server.knock(host=HOST)
    assert len(proxy.asked_for) == (1 if is_own else 2)  # a hash pin's certificate is fetched
    with pytest.raises(errors.Unauthenticated, match="does not match the address's pin"):
        server.knock(host=HOST, pin=pins.of_key(pins.new_key().public_key()))


def test_a_server_without_tls_is_diagnosed_through_it(proxy, door):
    server = door()
    proxy.ports.add(server.address.port)
    with pytest.raises(errors.FailedPrecondition, match="does not speak TLS"):
        server.knock(host=HOST)


@pytest.mark.parametrize("command", ["status", "doctor"])
@pytest.mark.parametrize(
    ("credentials", "cause"), [("ann:right", "a password"), ("ann:hunter2", "not allow this host")]
)
def test_a_refusal_names_the_proxy_and_never_its_password(proxy, command, credentials, cause):
    proxy.credentials = credentials
    result = run_command(
        *(*OUTBOARD, command),
        OUTBOARD_ADDRESS=f"t0k@{HOST}:7410",
        https_proxy=f"ann:hunter2@{proxy.place}",
    )
    (said,) = filter(None, (result.stdout, result.stderr))
    said = " ".join(said.split())  # lines are wrapped
    assert all(part in said for part in (proxy.place, cause, f"add {HOST} to no_proxy")), said
    assert "hunter2" not in said and base64.b64encode(b"ann:hunter2").decode() not in said


def test_loopback_never_goes_through_it(proxy, door):
    assert door().knock() and not proxy.asked_for


@pytest.mark.parametrize(
    ("address", "no_proxy", "is_proxied"),
    [
        ("gpu.lab:1", "", True),
        ("localhost:1", "", False),
        ("127.0.0.2:1", "", False),
        ("[::ffff:127.0.0.1]:1", "", False),
        ("0.0.0.0:1", "", False),
        ("unix:/run/x", "", False),
        ("gpu.lab:1", "*", False),
        ("gpu.lab:1", "other, LAB", False),
        ("gpu.lab.:1", ".lab", False),
        ("gpu.lab:1", "*.lab", False),
        ("gpu.lab:1", "gpu.lab:1", False),
        ("gpu.lab:1", "gpu.lab:2,pu.lab,10.0.0.0/8,.,", True),
        ("192.0.2.7:1", "192.0.2.0/24", False),
        ("192.0.2.7:1", "192.0.2.7:1", False),
        ("192.0.2.7:1", "192.0.2.70,::/0", True),
        ("[2001:db8::1]:1", "2001:db8::/32", False),
        ("[2001:db8::1]:1", "[2001:db8::1]:1", False),
    ],
)
def test_which_servers_it_is_for(unset, monkeypatch, address, no_proxy, is_proxied):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (proxies.proxy_for(addresses.parse(address)) is not None) == is_proxied


@pytest.mark.parametrize(
    "url", ["socks5://a:hunter2@p:1", "https://p", "http://a:1/hunter2@p", "a:hunter2@", "p:99999"]
)
def test_a_proxy_that_cannot_be_used_is_refused_and_not_passed_by(unset, monkeypatch, url):
    monkeypatch.setenv("https_proxy", url)
    with pytest.raises(errors.InvalidArgument, match="https_proxy must be http://") as caught:
        outboard.connect(f"t0k@{HOST}:7410")
    assert "hunter2" not in str(caught.value)
