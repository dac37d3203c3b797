"""The manual's examples run as written, against real servers."""

import contextlib
import dataclasses
import json
import os
import re
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from docs import pages
from servers import REPOSITORY, Server, run_command

TRAIN = """
import jax
assert "outboard" in jax.devices()[0].client.platform_version
assert jax.grad(lambda x: x * x)(3.0) == 6
"""
_PORT = re.compile(r"(?:(?<=\.[01]:)|(?<=localhost:)|(?<=-port ))[0-9]{4,5}\b")


@pytest.fixture(scope="module")
def docs_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    (folder / "data/gpt2").mkdir(parents=True)
    save_file({"wte.weight": np.ones((2, 3), np.float32)}, folder / "data/gpt2/model.safetensors")
    options = ("--data-dir", folder / "data", "--cpu-devices", 2)
    with Server(folder, *options, platform="cpu") as server:
        yield server


def free_ports(usual):
    with contextlib.ExitStack() as stack:
        sockets = {port: stack.enter_context(socket.create_server(("", 0))) for port in usual}
        return {port: str(each.getsockname()[1]) for port, each in sockets.items()}


@pytest.fixture
def follow(docs_server, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    for folder in ("examples", "proto", "docker"):
        (tmp_path / folder).symlink_to(REPOSITORY / folder)

    def follow(page):
        text = page.read_text()
        ports = free_ports({"7410", *_PORT.findall(text)})
        examples = pages.examples(_PORT.sub(lambda port: ports[port[0]], text))
        with contextlib.chdir(tmp_path):
            return run_command(
                *(sys.executable, Path(__file__).with_name("reader.py"), page),
                json.dumps(list(map(dataclasses.asdict, examples))),
                PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
                XDG_STATE_HOME=tmp_path / "state",
                OUTBOARD_ADDRESS=docs_server.address,
                OUTBOARD_LISTEN=f"127.0.0.1:{ports['7410']}",
                OUTBOARD_PLATFORM="cpu",
            )

    return follow


def has_examples(page):
    with contextlib.suppress(AssertionError):  # a bad mark is for the page's own test to report
        return bool(pages.examples(page.read_text()))
    return True


@pytest.mark.parametrize("page", list(filter(has_examples, pages.PAGES)), ids=pages.name)
def test_a_pages_examples(follow, page):
    result = follow(page)
    assert result.returncode == 0, result.stderr


def test_no_step_of_the_tutorial_is_skipped():
    assert "<!-- not run" not in (REPOSITORY / "docs/tutorial.md").read_text()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nx = 0\n```\n```python\n1 / x\n```", 'page.md", line 5'),
        ("```sh\nfalse\ntrue\n```", "page.md:1: the block ended with 1"),
        ("```sh\necho 1\n```\n<!-- output -->\n```text\n2\n```", r"printed '1\n', not '2\n'"),
        ("<!-- hidden sh\nexit 3\n-->", "ended with 3"),
        ("```sh\noutboard serve --drain soon\n```", "'--drain'"),
    ],
)
def test_a_wrong_example_is_noticed(follow, tmp_path, text, complaint):
    (page := tmp_path / "page.md").write_text(text)
    result = follow(page)
    assert result.returncode == 1
    assert complaint in result.stderr
