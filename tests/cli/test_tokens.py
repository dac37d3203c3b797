"""`outboard token` and `outboard evict`, against a live server."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

import outboard
from outboard.cli import app
from outboard_proto import addresses
from outboard_server.access.rights import Permission
from remote_jax import using
from servers import OUTBOARD, REPOSITORY, Server, eventually, run_command


@pytest.fixture
def server(shared_server):
    yield shared_server
    eventually(lambda: not shared_server.status().sessions)


def command(address, *arguments):
    """What the command prints. Its errors are raised."""
    variables = {"OUTBOARD_ADDRESS": address, "COLUMNS": "200"}
    result = CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def works(session):
    return session.tensor([3]).numpy().tolist() == [3]


def session_id(server, token):
    (id,) = [session.id for session in server.status().sessions if session.token == token]
    return id


def test_the_life_of_a_token(server):
    options = ["--memory", "8 GB", "--weight", "2.5", "--allow", "kernels"]
    made = run_command(
        *(*OUTBOARD, "token", "create", "[b]alice", *options, "--deny", "Share, persist"),
        **server.home,
    )
    (address,) = made.stdout.splitlines()
    assert (made.returncode, made.stderr) == (0, "")

    listed = command(server.address, "token", "list", "--json")
    (token,) = [each for each in json.loads(listed) if each["name"] == "[b]alice"]
    day = token.pop("created").partition("T")[0]
    permissions = ["variables", "checkpoints", "kernels"]
    assert token == {"name": "[b]alice", "memory": 8e9, "weight": 2.5, "permissions": permissions}
    rows = [line.split() for line in command(server.address, "token", "list").splitlines()]
    assert ["[b]alice", "7.5", "GiB", "2.5", ",".join(permissions), day] in rows

    with (
        outboard.connect(address) as first,
        outboard.connect(address) as second,
        outboard.connect(server.address) as bystander,
    ):
        assert works(first)
        printed = command(server.address, "token", "revoke", "[b]alice")
        assert printed == "Revoked [b]alice and ended 2 sessions.\n"
        assert [session.token for session in server.status().sessions] == ["owner"]
        for session in (first, second):
            with pytest.raises(outboard.PermissionDenied, match=r"revoked the token '\[b\]alice'"):
                works(session)
        assert works(bystander)
    with pytest.raises(outboard.Unauthenticated, match="revoked") as refusal:
        outboard.connect(address)
    secret = addresses.parse(address).token
    with pytest.raises(outboard.NotFound) as mistake:
        command(server.address, "token", "revoke", secret)
    seen = [listed, refusal.value, mistake.value, server.log.read_text()]
    assert secret not in repr(seen)


def test_rotating_changes_only_the_secret(server):
    old = server.token("rotated", 1 << 20, 3, deny=["share"])
    before = command(server.address, "token", "list", "--json")
    with outboard.connect(old) as session:
        session.variable("w", value=np.float32(7))
        session.sync()
        (new,) = command(server.address, "token", "rotate", "rotated").splitlines()
        with pytest.raises(outboard.PermissionDenied, match="rotated the token 'rotated'"):
            works(session)
    with outboard.connect(new) as session:
        assert session.variable("w").numpy() == 7
    with pytest.raises(outboard.Unauthenticated):
        server.status(old)
    assert command(server.address, "token", "list", "--json") == before


def test_only_taking_kernels_away_ends_a_tokens_sessions(server):
    with outboard.connect(server.token("demoted", allow=["kernels"])) as session:
        command(server.address, "token", "edit", "demoted", "--deny", "share")
        assert int(session.tensor(1) + 1) == 2
        command(server.address, "token", "edit", "demoted", "--deny", "kernels")
        with pytest.raises(outboard.Error, match="took `kernels` from the token 'demoted'"):
            int(session.tensor(1) + 1)


def test_an_edit_holds_for_running_sessions(server):
    def edit(*options):
        command(server.address, "token", "edit", "edited", *options)
        listed = json.loads(command(server.address, "token", "list", "--json"))
        (token,) = [each for each in listed if each["name"] == "edited"]
        return token.get("memory"), token["weight"], token["permissions"]

    address, block = server.token("edited", weight=2, deny=["share"]), np.ones(1 << 20, np.float32)
    with outboard.connect(address) as session:
        session.publish("kept", block, persist=True)
        with using(address):
            held, step = jnp.asarray(block), jax.jit(lambda x: (x + 1, x + 2), donate_argnums=0)
            step(held + 0)[0].block_until_ready()
            assert edit("--memory", "1MiB") == (1 << 20, 2, ["variables", "persist", "checkpoints"])
            with pytest.raises(
                (ValueError, jax.errors.JaxRuntimeError), match=r"quota of 1\.0 MiB"
            ):
                step(held)
            with pytest.raises(outboard.ResourceExhausted, match=r"quota of 1\.0 MiB"):
                session.tensor(block).wait()
            np.testing.assert_array_equal(held, block)
            np.testing.assert_array_equal(session.attach("kept").numpy(), block)

            changes = "--weight", "4", "--allow", "share", "--deny", "persist"
            assert edit(*changes) == (1 << 20, 4, ["variables", "share", "checkpoints"])
            assert edit("--no-quota") == (None, 4, ["variables", "share", "checkpoints"])
            np.testing.assert_array_equal(step(held)[1], block + 2)
        session.publish("shared", block, share=True)
        with pytest.raises(outboard.PermissionDenied, match="token edit edited --allow persist"):
            session.publish("kept", block * 0)
        np.testing.assert_array_equal(session.attach("kept").numpy(), block)
        for name in ("kept", "shared"):
            session.unpublish(name)
    with pytest.raises(outboard.InvalidArgument, match="weight is from"):
        edit("--weight", "0")


def test_only_the_owner_manages_tokens(server):
    address = server.token("mallory", allow=list(Permission))
    for arguments in (["create", "x"], ["list"], ["revoke", "mallory"], ["revoke", "unknown"]):
        with pytest.raises(outboard.PermissionDenied, match="only the server's owner"):
            command(address, "token", *arguments)
    for line in ("token edit mallory --no-quota", "token rotate mallory", "variables transfer a b"):
        with pytest.raises(outboard.PermissionDenied, match="only the server's owner"):
            command(address, *line.split())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["token", "create", "a", "--weight", "nan"], "weight is from 0.01 to 1000, not nan"),
        (["token", "create", "a", "--weight", "0"], "weight is from 0.01 to 1000, not 0"),
        (["token", "create", "a", "--memory", "0"], "leave it out for no quota"),
        (["token", "create", "a", "--allow", "all"], "no permission 'all'"),
        (["token", "create", "caf\udce9"], "the name is not valid UTF-8"),
        (["token", "create", "a" * 100_000], "the limit is 65,536"),
        (["token", "edit", "a"], "give one of --memory"),
        (["token", "edit", "a", "--memory", "0"], "--no-quota removes it"),
        (["token", "edit", "a", "--memory", "1g", "--no-quota"], "cannot go with"),
        (["token", "rotate", "owner"], "delete owner-token"),
        (["evict", "1", "--reason", "x" * 201], "at most 200 characters"),
    ],
)
def test_bad_arguments(server, arguments, cause):
    with pytest.raises(outboard.InvalidArgument, match=cause):
        command(server.address, *arguments)


def test_a_holder_sees_and_evicts_only_its_own_sessions(server):
    bob, carol = server.token("bob"), server.token("carol")
    with outboard.connect(bob) as bobs, outboard.connect(carol) as carols:
        kept = carols.tensor([1.0] * 250, "float32")
        kept.numpy()
        seen = command(bob, "status", "--json")
        assert "carol" not in seen
        assert [session["token"] for session in json.loads(seen)["sessions"]] == ["bob"]
        assert json.loads(seen)["bytes_in_use"] == server.status().bytes_in_use >= 1000

        refusals = []
        for id in (session_id(server, "carol"), "999999"):
            with pytest.raises(outboard.NotFound) as refusal:
                command(bob, "evict", id)
            refusals.append(str(refusal.value))
        assert refusals[0] == refusals[1]

        command(bob, "evict", session_id(server, "bob"))
        with pytest.raises(outboard.Aborted, match="by a holder of the token 'bob', who gave no"):
            works(bobs)
        assert works(carols)


def test_an_evicted_jax_program_is_told_who_and_why(server):
    code = """
        import jax
        x = jax.numpy.ones(3).block_until_ready()
        input("ready\\n")
        try:
            print(x + 1)
        except jax.errors.JaxRuntimeError as error:
            print(error)
    """
    address = server.token("dave")
    with server.start(code, OUTBOARD_ADDRESS=address, OUTBOARD_NAME="a\x1b[2J") as client:
        client.stdout.readline()
        id = session_id(server, "dave")
        printed = command(server.address, "evict", id, "--reason", "100% idle\n\x1b[2Jsince noon")
        assert printed == f"Evicted session {id} (a\\x1b[2J).\n"
        told, _ = client.communicate("\n")
    assert r"evicted by the server's owner: '100% idle\n\x1b[2Jsince noon'" in told
    assert "\x1b" not in server.log.read_text()
    assert not server.status(address).sessions


@pytest.mark.slow
def test_an_endless_program_holds_up_no_revocation(own_server):
    code = """
        import jax
        loop = jax.jit(lambda x: jax.lax.while_loop(lambda x: x <= 1, jax.numpy.sin, x))
        try:
            loop(1.0).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            print(error)
    """
    address = own_server.token("looper")
    with own_server.start(code, OUTBOARD_ADDRESS=address) as client:
        eventually(lambda: own_server.status().executions)
        with outboard.connect(address) as later:
            assert own_server.revoke("looper") == 2
            with pytest.raises(outboard.PermissionDenied, match="revoked"):
                works(later)
        assert "revoked the token 'looper'" in client.stdout.readline()


def test_no_session_that_opens_during_a_revocation_survives(server):
    address = server.token("racer")
    sessions, under_way = [], threading.Event()

    def connect_until_refused():
        with contextlib.suppress(outboard.Unauthenticated, outboard.PermissionDenied):
            for _ in range(100):
                sessions.append(outboard.connect(address))
                under_way.set()

    try:
        with ThreadPoolExecutor(4) as pool:
            racers = [pool.submit(connect_until_refused) for _ in range(4)]
            assert under_way.wait(30)
            server.revoke("racer")
        assert [racer.result() for racer in racers] == [None] * 4
        eventually(lambda: not server.status().sessions)
    finally:
        for session in sessions:
            session.close()


def test_servers_share_a_state_folder(server, tmp_path):
    with Server(tmp_path, "--state-dir", server.folder / "state/outboard") as other:
        there = other.holder(server.token("erin"))
        other.token("frank")
        with outboard.connect(there) as session:
            command(server.address, "token", "edit", "erin", "--memory", "1MiB")
            assert [each.quota for each in other.status().sessions] == [1 << 20]
            there = other.holder(command(server.address, "token", "rotate", "erin"))
            eventually(lambda: not other.status().sessions)
            with pytest.raises(outboard.PermissionDenied, match="rotated the token 'erin'"):
                works(session)
        with outboard.connect(there) as session:
            assert server.revoke("erin") == 0
            with pytest.raises(outboard.Unauthenticated):
                other.status(there)
            eventually(lambda: not other.status().sessions)
            with pytest.raises(outboard.PermissionDenied, match="revoked the token 'erin'"):
                works(session)
    assert "frank" in command(server.address, "token", "list")


def test_a_damaged_file_admits_only_the_owner_and_ends_no_session(server):
    address = server.token("grace")
    file = server.folder / "state/outboard/tokens.json"
    good = file.read_bytes()
    with outboard.connect(address) as session:
        file.write_bytes(good[:-20])
        try:
            eventually(lambda: "tokens.json is damaged" in server.log.read_text())
            with pytest.raises(outboard.FailedPrecondition, match="its token file") as refusal:
                outboard.connect(address)
            assert str(file) not in str(refusal.value)
            with pytest.raises(outboard.FailedPrecondition, match=r"tokens\.json is damaged"):
                server.token("heidi")
            start = run_command(*OUTBOARD, "serve", "--listen", "127.0.0.1:0", **server.home)
            assert (start.returncode, start.stderr.count("\n")) == (1, 1)
            assert f"{file} is damaged" in start.stderr
            assert works(session)
            assert file.read_bytes() == good[:-20]
        finally:
            file.write_bytes(good)
    assert server.status(address).devices


def test_no_secret_is_in_the_servers_arguments(server):
    process = psutil.Process(server.process.pid)
    lines = [each.cmdline() for each in (process, *process.children(recursive=True))]
    assert server.parsed.token not in repr(lines)


def test_a_misplaced_address_is_not_repeated(server):
    result = run_command(*OUTBOARD, "status", server.address)
    assert result.returncode == 1
    assert "set OUTBOARD_ADDRESS" in result.stderr
    assert server.parsed.token not in result.stderr


def test_the_help_and_the_manual_name_every_permission():
    for text in (command("", "token", "create", "-h"), (REPOSITORY / "docs/tokens.md").read_text()):
        assert all(permission in text for permission in Permission)
