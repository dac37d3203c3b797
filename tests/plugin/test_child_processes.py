"""A child that its program pins to the CPU stays off the server, and any other uses it."""

import json
import sys

import pytest

from servers import OUTBOARD, run_command

# Takes a list of children, and prints where each one's arrays are.
PROGRAM = """
import json, multiprocessing, os, subprocess, sys

def where(options={}, variables={}):
    os.environ.update(variables)
    import jax
    for name, value in options.items():
        jax.config.update(name, value)
    return "server" if "outboard" in jax.devices()[0].client.platform_version else "local"

def start(how, options={}, variables={}):
    if how == "self":
        return where(options, variables)
    if how in ("subprocess", "shell"):
        command = [sys.executable, __file__, json.dumps([{"how": "self", "options": options}])]
        shell = ["sh", "-c", '"$@"; exit', "sh"] * (how == "shell")
        printed = subprocess.check_output(shell + command, env=os.environ | variables, text=True)
        return printed.strip()
    with multiprocessing.get_context(how).Pool(1) as pool:
        return pool.apply(where, (options, variables))

if __name__ == "__main__":
    print(*(start(**child) for child in json.loads(sys.argv[1])))
"""
PLATFORMS = {"variables": {"JAX_PLATFORMS": "cpu"}}
OPTION = {"options": {"jax_platforms": "cpu"}}
NO_GPUS = {"variables": {"CUDA_VISIBLE_DEVICES": ""}}


@pytest.fixture
def check(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)

    def check(launcher, children, **variables):
        plan = json.dumps([{"how": how} | pin for how, pin, _ in children])
        result = run_command(*launcher, script, plan, **variables)
        assert result.stdout.split() == [place for *_, place in children], result.stderr

    return check


def test_children_of_a_program_that_never_imports_jax(check, server):
    children = [
        ("shell", PLATFORMS, "local"),
        ("subprocess", {"variables": {"JAX_PLATFORM_NAME": "cpu"}}, "local"),
        ("fork", NO_GPUS, "local"),
        ("forkserver", OPTION, "local"),
        ("spawn", {}, "server"),
        ("subprocess", {"variables": {"CUDA_VISIBLE_DEVICES": "0"}}, "server"),
    ]
    check([sys.executable], children, OUTBOARD_ADDRESS=server.address)


def test_what_the_shell_says_pins_neither_the_program_nor_its_children(check, server):
    children = [
        ("subprocess", {}, "server"),
        ("self", {}, "server"),
        ("spawn", {}, "server"),
        ("spawn", OPTION, "local"),
    ]
    shell = ["sh", "-c", 'JAX_PLATFORMS=cpu CUDA_VISIBLE_DEVICES= "$@"; exit', "sh"]
    check([*shell, sys.executable], children, OUTBOARD_ADDRESS=server.address)


def test_children_of_a_program_that_sets_the_address_itself(check, server):
    children = [
        ("self", {"variables": {"OUTBOARD_ADDRESS": server.address}} | OPTION, "server"),
        ("subprocess", PLATFORMS, "local"),
        (
            "subprocess",
            {"variables": {"OUTBOARD_ADDRESS": f"{server.address},"}} | OPTION,
            "server",
        ),
    ]
    check([sys.executable], children)


@pytest.mark.parametrize("is_embedded", [True, False])
def test_children_under_outboard_run(check, server, is_embedded):
    children = [
        ("subprocess", PLATFORMS, "local"),
        ("subprocess", {}, "server"),
        ("self", OPTION, "server"),
    ]
    address = "" if is_embedded else server.address
    check([*OUTBOARD, "run"], children, OUTBOARD_ADDRESS=address, JAX_PLATFORMS="cpu")
