"""Without TLS, a server proves itself before a client sends it anything of use."""

import contextlib
import dataclasses
import hashlib
import secrets
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import outboard
from outboard import doctor
from outboard.wire import choosing
from outboard.wire.channel import Channel
from outboard.wire.connection import ConnectionEnded
from outboard.wire.proving import Challenge
from outboard_proto import addresses, challenges, errors, framing, rpc
from outboard_proto.addresses import Address
from outboard_proto.challenges import PROOF_KEY, Response
from outboard_proto.v1.outboard_pb2 import Batch, Hello, Replies, Welcome
from outboard_proto.v1.status_pb2 import ServerStatus, StatusRequest
from proxy import Proxy
from servers import eventually

TOKEN = secrets.token_hex(24)
STATUS = f"/{rpc.SERVICE}/Status"
UNAUTHENTICATED = grpc.StatusCode.UNAUTHENTICATED


class Impostor(grpc.GenericRpcHandler):
    """Answers every method in one way, and keeps all that it hears."""

    def __init__(self, behaviour):
        self.behaviour, self.credentials, self.frames = behaviour, [], []

    def service(self, details):
        credential = dict(details.invocation_metadata).get(rpc.TOKEN_KEY, "")
        self.credentials.append(credential)
        return grpc.stream_stream_rpc_method_handler(
            lambda frames, context: self.behaviour(self, credential, frames, context)
        )

    def has_nothing_of_use(self):
        kinds = {credential.partition(" ")[0] for credential in self.credentials}
        return kinds == {"Challenge"} and not self.frames


def unimplemented(impostor, credential, frames, context):
    context.abort(grpc.StatusCode.UNIMPLEMENTED, "no such method")


def as_version_0_1_0(impostor, credential, frames, context):
    context.abort(UNAUTHENTICATED, "the token is wrong, or has been revoked")


def welcoming(impostor, credential, frames, context):
    yield framing.encode(Replies(welcome=Welcome(protocol_version=1)))


def proving_with(token):
    def prove(impostor, credential, frames, context):
        if credential.startswith(challenges.CHALLENGE_PREFIX):
            proof = challenges.proof(challenges.key_of(token), credential.split()[-1] + "00")
            context.set_trailing_metadata([(PROOF_KEY, f"00 {proof}")])
            context.abort(UNAUTHENTICATED, "call again")
        impostor.frames.append(next(frames))
        yield from welcoming(impostor, credential, frames, context)

    return prove


@contextlib.contextmanager
def listening(behaviour, path=""):
    impostor = Impostor(behaviour)
    with ThreadPoolExecutor(4) as pool:
        server = grpc.server(pool, [impostor])
        port = server.add_insecure_port(f"unix:{path}" if path else "127.0.0.1:0")
        place = Address(path=path) if path else Address("127.0.0.1", port)
        impostor.address = dataclasses.replace(place, token=TOKEN)
        server.start()
        try:
            yield impostor
        finally:
            server.stop(0).wait()


def by_session(address):
    outboard.connect(address.with_secret()).close()


def by_command(address):
    with contextlib.closing(Channel(address)) as channel:
        channel.call("Status", StatusRequest(), ServerStatus)


def by_choosing(address):
    choosing.roomiest([address])


@pytest.mark.parametrize("connect", [by_session, by_command, by_choosing])
@pytest.mark.parametrize(
    ("behaviour", "kind", "words"),
    [
        (unimplemented, errors.Unavailable, "is not Outboard"),
        (
            as_version_0_1_0,
            errors.FailedPrecondition,
            "0.1.0, upgrade it, or restart it with --tls",
        ),
        (welcoming, errors.Unauthenticated, "Something else answers"),
        (proving_with("a guess"), errors.Unauthenticated, "Something else answers"),
    ],
)
def test_whoever_holds_the_port_gets_no_token(connect, behaviour, kind, words):
    with listening(behaviour) as impostor, pytest.raises(kind, match=words):
        connect(impostor.address)
    assert impostor.has_nothing_of_use()


def test_nor_on_a_unix_socket_or_from_the_doctor(tmp_path_factory):
    with listening(welcoming, str(tmp_path_factory.mktemp("s") / "s")) as impostor:
        with pytest.raises(errors.Unauthenticated, match="the token was not sent"):
            by_session(impostor.address)
        found = {each.check: each for each in doctor.examine(impostor.address.with_secret(), 60)}
    assert found["server"].verdict == "failed" and "Something else" in found["server"].detail
    assert impostor.has_nothing_of_use()


def test_a_client_with_no_token_believes_no_welcome():
    with listening(welcoming) as impostor, pytest.raises(errors.Unauthenticated):
        by_session(impostor.address.place)


@pytest.mark.parametrize("connect", [by_session, by_command])
def test_a_port_that_changes_hands_after_the_proof_is_found_out(connect):
    """This one passes the challenge as the server would, and then cannot confirm."""
    with (
        listening(proving_with(TOKEN)) as impostor,
        pytest.raises(errors.Unauthenticated, match="Something else answers"),
    ):
        connect(impostor.address)
    assert not any(TOKEN in each or TOKEN.encode().hex() in each for each in impostor.credentials)


def test_a_session_does_not_resume_with_whoever_took_the_port(server):
    with (
        listening(welcoming) as impostor,
        Proxy(server.address) as proxy,
        outboard.connect(proxy.address) as session,
    ):
        x = session.tensor(20) + 22
        proxy.redirect(str(impostor.address))
        proxy.cut()
        with pytest.raises(errors.Unauthenticated, match=r"arrays are gone.*token was not sent"):
            (x + 1).numpy()
    assert impostor.has_nothing_of_use()
    server.evict(session.id)


def call(channel, method, credential, request=b""):
    """How it ends, and its first message."""
    frames = channel.stream_stream(method)(iter([request]), 60, [(rpc.TOKEN_KEY, credential)])
    try:
        return None, next(frames)
    except grpc.RpcError as error:
        return ConnectionEnded(
            error.code().value[0], error.details(), dict(error.trailing_metadata())
        ), b""
    finally:
        frames.cancel()


@pytest.fixture
def raw(server):
    with grpc.insecure_channel(rpc.target(server.parsed)) as channel:
        yield channel


def answered(channel, token):
    challenge = Challenge(token)
    challenge.check_proof(call(channel, STATUS, challenge.text)[0])
    return challenge


def test_a_response_is_good_once_for_one_method_at_one_server(server, raw):
    response = answered(raw, server.parsed.token).response(STATUS)
    listing = f"/{rpc.SERVICE}/ListTokens"
    for changed in (response, response.replace(STATUS, listing)):
        assert call(raw, listing, changed)[0].code == errors.Unauthenticated.code
    assert ServerStatus.FromString(call(raw, STATUS, response)[1]).devices
    assert "has been used" in call(raw, STATUS, response)[0].details
    from_elsewhere = Response.of(server.parsed.token, secrets.token_hex(32), STATUS)
    assert call(raw, STATUS, str(from_elsewhere))[0].code == errors.Unavailable.code


def test_the_response_for_a_goodbye_opens_no_session(server, raw):
    hello = framing.encode(Batch(hello=Hello(protocol_version=1)))
    challenge = answered(raw, server.parsed.token)
    goodbye = challenge.response(challenges.GOODBYE)
    assert call(raw, STATUS, goodbye)[0].code == errors.Unauthenticated.code
    assert call(raw, rpc.SESSION, challenge.response(rpc.SESSION), hello)[1]
    assert "only for a goodbye" in call(raw, rpc.SESSION, goodbye, hello)[0].details


def test_the_stored_hash_lets_nobody_in(server, raw):
    token = addresses.parse(server.token("hashed")).token
    stored = hashlib.sha256(token.encode()).digest()
    for guess in (stored, stored.hex().encode(), b""):
        honest = Response.parse(answered(raw, token).response(STATUS))
        forged = honest._replace(masked=challenges.mask(guess, stored, honest.nonces, STATUS))
        assert call(raw, STATUS, str(forged))[0].code == errors.Unauthenticated.code
    assert call(raw, STATUS, rpc.TOKEN_PREFIX + stored.hex())[0].code == errors.Unauthenticated.code
    assert call(raw, STATUS, answered(raw, token).response(STATUS))[0] is None
    server.revoke("hashed")


def test_a_stub_still_sends_its_token_as_it_is(server, raw):
    hello = framing.encode(Batch(hello=Hello(protocol_version=1)))
    bearer = rpc.TOKEN_PREFIX + server.parsed.token
    assert ServerStatus.FromString(call(raw, STATUS, bearer)[1]).devices
    assert Replies.FromString(call(raw, rpc.SESSION, bearer, hello)[1]).welcome.session_id


@pytest.mark.parametrize(
    "credential", ["Challenge ", "Challenge {id} short", "Response ", "Response {id} a b zz"]
)
def test_a_malformed_one_is_refused(server, raw, credential):
    id = challenges.key_id(challenges.key_of(server.parsed.token))
    ending, _ = call(raw, STATUS, credential.format(id=id))
    assert (ending.code, ending.trailers[PROOF_KEY]) == (errors.Unauthenticated.code, "")


@pytest.mark.parametrize("connect", [by_session, by_command])
def test_a_revoked_colleague_is_sent_to_the_owner_and_not_to_the_owners_file(server, connect):
    address = addresses.parse(server.token("leaver"))
    server.revoke("leaver")
    with pytest.raises(errors.Unauthenticated) as caught:
        connect(address)
    assert str(caught.value).endswith(
        "the token is wrong, or has been revoked. Ask the server's owner for a new address"
    )
    with pytest.raises(errors.Unauthenticated, match="a token is required") as caught:
        connect(address.place)
    assert "address-file" not in str(caught.value)


def test_a_goodbye_needs_no_new_connection_or_challenge(server):
    with Proxy(server.address) as proxy:
        with outboard.connect(proxy.address) as session:
            proxy.refuse()
        eventually(lambda: server.session(session.id) is None)


def test_a_server_that_lacks_a_newer_method_is_to_be_upgraded(server):
    with pytest.raises(errors.Unimplemented, match="too old for this command; upgrade it"):
        server.call("FromALaterRelease", StatusRequest(), ServerStatus)
