"""The `outboard` command, as users type it."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

import outboard
from processes import has_ended
from servers import (
    OUTBOARD,
    PLATFORM,
    REPOSITORY,
    Server,
    environment,
    eventually,
    run_command,
    search_path,
)

REPORT = """
import sys, jax
print("outboard" in jax.devices()[0].client.platform_version, len(jax.devices()), sys.argv[1:])
sys.exit(3)
"""


def outboard_command(*arguments, **variables):
    return run_command(*OUTBOARD, *arguments, **variables)


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "report.py").write_text(REPORT)
    return path


def test_version_and_help():
    assert outboard_command("--version").stdout == f"outboard {outboard.__version__}\n"
    assert {"serve", "run", "status"} <= set(outboard_command("--help").stdout.split())
    assert "OUTBOARD_LISTEN" in outboard_command("serve", "--help", COLUMNS=200).stdout


def test_run_passes_on_arguments_and_the_exit_code(script):
    result = outboard_command(
        *("run", "--platform", "cpu", "--cpu-devices", 3, script, "-m", "--help"),
        OUTBOARD_TLS_CERT="meant for outboard serve",
    )
    assert (result.returncode, result.stdout, result.stderr) == (3, "True 3 ['-m', '--help']\n", "")


def test_run_uses_the_configured_server_for_a_module_or_a_command(script, four_device_server):
    variables = {
        "OUTBOARD_ADDRESS": four_device_server.address,
        "PYTHONPATH": search_path(script.parent),
    }
    for program in (["-m", "report"], ["--", sys.executable, script]):
        result = outboard_command("run", *program, "--x", **variables)
        assert (result.returncode, result.stdout) == (3, "True 4 ['--x']\n")


@pytest.mark.parametrize("program", [["missing.py"], ["--", "no-such-command"]])
def test_run_names_a_missing_program(program):
    result = outboard_command("run", *program)
    assert result.returncode == 1
    assert repr(program[-1]) in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signals_reach_the_program_and_the_embedded_server_ends(number):
    command = [*OUTBOARD, "run", "--platform", "cpu", "--", "sh", "-c", "echo ready; exec cat"]
    with subprocess.Popen(
        command,
        env=environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as run:
        assert run.stdout.readline() == b"ready\n"
        children = psutil.Process(run.pid).children()
        (server,) = [child for child in children if "serve" in child.cmdline()]
        run.send_signal(number)
        assert run.wait() == -number
    eventually(lambda: has_ended(server))


def test_status(own_server):
    code = "import jax; x = jax.numpy.zeros(250).block_until_ready(); input('ready\\n')"
    with own_server.start(code, OUTBOARD_NAME="[red]\x1b[2Jname") as client:
        client.stdout.readline()
        eventually(lambda: own_server.status().bytes_in_use == 1000)
        report = json.loads(outboard_command("status", "--json", **own_server.home).stdout)
        text = outboard_command("status", OUTBOARD_ADDRESS=own_server.address, COLUMNS=200).stdout
    assert report["bytes_in_use"] == 1000
    assert report["compilations"] == report["executions"] > 0
    (session,) = report["sessions"]
    assert session.keys() >= {"id", "bytes_swapped", "device_seconds"}
    assert (session["name"], session["bytes_in_use"]) == ("[red]\x1b[2Jname", 1000)
    assert r"[red]\x1b[2Jname" in text
    assert "\x1b" not in text + own_server.log.read_text()


def test_status_with_no_server(tmp_path):
    result = outboard_command("status", XDG_STATE_HOME=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "no server running" in result.stderr


def test_the_token_is_private_lasts_and_stays_out_of_the_log(tmp_path):
    with Server(tmp_path) as first:
        assert first.address_file.stat().st_mode & 0o777 == 0o600
    assert first.process.returncode == 0
    assert first.parsed.token not in first.log.read_text()
    with Server(
        tmp_path, listen=str(first.parsed), env={"OUTBOARD_ADDRESS": first.address}
    ) as second:
        assert second.address == first.address


def test_serve_says_why_it_cannot_start(server, tmp_path):
    for arguments, cause in [
        (["--listen", server.parsed], "already in use"),
        (["--tls", "--plaintext"], "--plaintext cannot go with --tls"),
        (["--advertise", "0.0.0.0"], "--advertise needs a host that clients can use"),
        (["--listen", "7410"], "HOST:PORT"),
        (["--listen", "127.0.0.1:0", "--platform", "rocm"], "cannot open the rocm platform"),
        (
            ["--listen", "127.0.0.1:0", "--address-file", tmp_path / "a/b"],
            "cannot write the address",
        ),
    ]:
        result = outboard_command("serve", *arguments, XDG_STATE_HOME=tmp_path)
        assert result.returncode == 1
        assert cause in result.stderr.splitlines()[-1]
        assert "Traceback" not in result.stderr


def test_the_demo_learns():
    example = REPOSITORY / "examples/train_transformer.py"
    result = outboard_command("run", "--platform", PLATFORM, example, "--steps", 60)
    assert result.returncode == 0, result.stderr
    assert "outboard" in result.stdout
    losses = [
        float(line.split("loss")[1].split()[0])
        for line in result.stdout.splitlines()
        if "loss" in line
    ]
    assert losses[-1] < losses[0] * 0.8
