"""A program that just ends leaves no socket for Python to warn of."""

import pytest

from servers import LANES, OUTBOARD, run_command, run_python

STRICT = {"PYTHONDEVMODE": 1, "PYTHONWARNINGS": "error"}
OPS = "import outboard; x = outboard.connect().tensor(20) + 22; print(x.numpy())"
JAX = "import jax; x = jax.device_put(42); print(x)"


@pytest.mark.parametrize(
    ("code", "transport"), [*((OPS, each) for each in ("grpc", *LANES)), (JAX, LANES[0])]
)
def test_a_client(server, code, transport):
    result = run_python(
        code, OUTBOARD_ADDRESS=server.address, OUTBOARD_TRANSPORT=transport, **STRICT
    )
    assert (result.stdout, result.stderr) == ("42\n", "")


def test_a_command_and_its_embedded_server(tmp_path):
    (script := tmp_path / "script.py").write_text(OPS)
    result = run_command(*OUTBOARD, "run", "--platform", "cpu", script, **STRICT)
    assert (result.stdout, result.stderr) == ("42\n", "")
