"""A session's default name tells runs apart, and gives away no secret."""

import os

import pytest

from outboard.wire.naming import default_name


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("/home/ann/train.py", "train.py"),
        ("/lib/trainer/__main__.py 3", "trainer 3"),
        (
            "t.py --lr 1e-3 --seed=4 -n -2 opt.b1=.9 --fast",
            "t.py --lr 1e-3 --seed=4 -n -2 opt.b1=.9",
        ),
        ("t.py --config /secret/place/big.yaml small.gin", "t.py --config big.yaml small.gin"),
        (
            "t.py hunter2 --wandb 0123abcd --db=pg://ann:pw@host/a.json --card 4111111111111111",
            "t.py",
        ),
        ("t.py --password 123456 --api-key=12 -p 1234 db.PIN=7 --auth key.json", "t.py"),
        ("t.py https://host/?signature=12 --x\x1b 1", "t.py"),
        ("t.py" + " --a 1" * 50 + " --z 2", "t.py" + " --a 1" * 9 + " --z 2"),
    ],
)
def test_the_default(command, shown):
    assert default_name(command.split(" ")).partition(" ")[2] == f"{shown} #{os.getpid()}"


def test_two_runs_of_one_command_differ(server):
    code = "import outboard; session = outboard.connect(); print(session.id); input()"
    with server.start(code) as first, server.start(code) as second:
        for process in (first, second):
            name = server.session(process.stdout.readline().strip()).name
            assert name.endswith(f" -c #{process.pid}")
