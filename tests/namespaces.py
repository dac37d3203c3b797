"""Two network namespaces with a virtual cable between them, and nothing else."""

import contextlib
import os
import shutil
import subprocess

import pytest

SERVER_IP, CLIENT_IP = "192.0.2.1", "192.0.2.2"


def _own_user(*options):
    """Any user but root needs a user namespace to make the others in."""
    return options if os.geteuid() else ()


def _entering(process):
    user = _own_user("--user", "--preserve-credentials")
    return ["nsenter", "--target", str(process.pid), *user, "--net"]


@contextlib.contextmanager
def _namespace(*launcher):
    """It lasts as long as a process in it does, and this one ends when its input closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*launcher, "sh", "-c", "echo; exec cat"], text=True, **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip(f"cannot make a network namespace: {holder.stderr.read().strip()}")
        yield holder


def _configure(holder, *commands):
    result = subprocess.run(
        [*_entering(holder), "ip", "-batch", "-"],
        input="\n".join(commands) + "\n",
        capture_output=True,
        text=True,
    )
    if result.returncode:
        pytest.skip(f"cannot join two network namespaces: {result.stderr.strip()}")


@contextlib.contextmanager
def two_machines():
    """Yields what to put before a command to run it on the server's side, and on the client's."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {' and '.join(missing)}")
    with (
        _namespace("unshare", "--net", *_own_user("--map-root-user")) as server,
        _namespace(*_entering(server), "unshare", "--net") as client,
    ):
        _configure(server, f"link add name cable type veth peer name cable netns {client.pid}")
        for holder, ip in ((server, SERVER_IP), (client, CLIENT_IP)):
            _configure(holder, f"addr add {ip}/24 dev cable", "link set cable up", "link set lo up")
        yield _entering(server), _entering(client)
