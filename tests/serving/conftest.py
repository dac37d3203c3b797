"""A server's real port, certificates and address file, with no device behind them."""

import contextlib
import dataclasses
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from outboard.wire.channel import Channel, grpc
from outboard_proto import addresses, rpc
from outboard_proto.v1.status_pb2 import ServerStatus, StatusRequest
from outboard_server.access.address_file import AddressFile
from outboard_server.access.advertising import Advertisement
from outboard_server.access.authentication import TokenCheck
from outboard_server.access.certificates import Certificates
from outboard_server.access.tokens import TokenBook
from outboard_server.settings import Settings
from outboard_server.transport import grpc_listener


@dataclasses.dataclass
class Door:
    settings: Settings
    tokens_seen: list
    sessions_ended: int = 0

    @property
    def address(self):
        return addresses.parse(self.settings.address_file.read_text())

    def knock(self, **changes):
        """Make a call, with these parts of the address changed."""
        address = addresses.parse(dataclasses.replace(self.address, **changes).with_secret())
        with contextlib.closing(Channel(address)) as channel:
            return channel.call("Status", StatusRequest(), ServerStatus).platform == "door"


@pytest.fixture
def door(tmp_path, monkeypatch):
    """Opens one on loopback, which takes milliseconds. Keywords are Settings."""
    for name in [name for name in os.environ if name.startswith("OUTBOARD_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    numbers = itertools.count()
    (credentials := tmp_path / "door").mkdir()
    (credentials / "owner-token").write_text("s3cret")

    def open_door(listen="127.0.0.1:0", **choices):
        file = tmp_path / f"address{next(numbers)}"
        settings = Settings(addresses.parse(listen), tmp_path, address_file=file, **choices)
        opened = Door(settings, [])

        def status(_, context):
            opened.tokens_seen.append(dict(context.invocation_metadata()).get(rpc.TOKEN_KEY))
            return ServerStatus(platform="door").SerializeToString()

        def echo(frames, _):
            try:
                yield from frames
            finally:
                opened.sessions_ended += 1

        methods = {
            "Status": grpc.unary_unary_rpc_method_handler(status),
            "Session": grpc.stream_stream_rpc_method_handler(echo),
        }
        server = grpc.server(
            stack.enter_context(ThreadPoolExecutor(4)),
            [grpc.method_handlers_generic_handler(rpc.SERVICE, methods)],
            interceptors=[TokenCheck(TokenBook(credentials))],
            options=grpc_listener.options(settings),
        )
        certificates = Certificates(settings) if settings.uses_tls else None
        bound = grpc_listener.bind(server, settings.listen, certificates)
        server.start()
        stack.callback(lambda: server.stop(None).wait())
        advertisement = Advertisement(settings, bound, "s3cret", certificates, AddressFile(file))
        stack.callback(advertisement.withdraw)
        advertisement.publish()
        if certificates:
            certificates.on_renewal = advertisement.renew
        return opened

    with contextlib.ExitStack() as stack:
        yield open_door
