"""A real model generates the same text through a server as it does locally."""

import sys

import pytest

from servers import REPOSITORY, run_command


@pytest.mark.model
@pytest.mark.timeout(900)
def test_the_same_tokens(server):
    command = [sys.executable, REPOSITORY / "examples/generate_gpt2.py", "--tokens", 40, "--ids"]
    local = run_command(*command, timeout=800)
    before = server.status().executions
    remote = run_command(*command, OUTBOARD_ADDRESS=server.address)
    assert (local.returncode, remote.returncode) == (0, 0), local.stderr + remote.stderr
    assert remote.stdout == local.stdout
    assert len(local.stdout.split()) >= 40
    assert server.status().executions >= before + 40
