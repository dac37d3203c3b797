"""`outboard top`: its figures and layout, and how it treats a terminal."""

import contextlib
import io
import os
import pty
import signal
import subprocess
import termios

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

import outboard
from outboard.cli.dashboard import Sample, activity, totals
from outboard.cli.output import as_dict
from outboard_proto.addresses import Address
from outboard_proto.v1.status_pb2 import ServerStatus, SessionStatus
from servers import OUTBOARD, environment, run_command

SERVER = Address("127.0.0.1", 7410, token="secret")
GIB = 1 << 30
HOSTILE = "[/][red]\x1b[2J\x9b\u202e\n:smile:"
SPELLED = r"[/][red]\x1b[2J\x9b\u202e\n:smile:"
ENTER_SCREEN, LEAVE_SCREEN, SHOW_CURSOR = b"\x1b[?1049h", b"\x1b[?1049l", b"\x1b[?25h"


def report(*sessions, **fields):
    devices = [{"id": id, "kind": "H100"} for id in range(2)]
    return ServerStatus(devices=devices, sessions=sessions, **fields)


def session(id, name, token, **fields):
    return SessionStatus(id=id, name=name, token=token, **fields)


def lines(view, width=200):
    console = Console(file=io.StringIO(), width=width)
    console.print(view)
    return console.file.getvalue().splitlines()


def test_figures():
    before = report(
        {"id": "1", "device_seconds": 50},
        {"id": "2", "device_seconds": 10},
        tokens=[{"name": "ann", "device_seconds": 70}],
        executions=100,
    )
    now = report(
        session("1", "nb", "ann", device_seconds=50, bytes_swapped=GIB, idle_seconds=400),
        session("2", "fit", "ann", device_seconds=11, bytes_in_use=3 * GIB, quota=8 * GIB),
        session("3", "new", "bo", device_seconds=2, queued=1200, waits_for="device"),
        session("4", "cut", "bo", is_lost=True),
        tokens=[
            {"name": "bo", "device_seconds": 900},
            {"name": "ann", "device_seconds": 71, "bytes_in_use": 3 * GIB, "bytes_swapped": GIB},
        ],
        pools=[{"device_ids": [0, 1], "bytes_in_use": 3 * GIB, "bytes_limit": 12 * GIB}],
        bytes_in_use=3 * GIB,
        bytes_swapped=GIB,
        executions=2500,
    )
    shown = lines(activity(SERVER, Sample(before, 7), Sample(now, 9), 200))
    assert "secret" not in shown[0]
    assert [" ".join(line.split()) for line in shown[1:] if line] == [
        "3.0 GiB in use, 1.0 GiB swapped, 0 compilations, 2,500 executions (1,200/s)",
        "Devices Memory Limit Full",
        "0-1 3.0 GiB 12.0 GiB 25%",
        "Token Memory Swapped Device",
        "ann 3.0 GiB 1.0 GiB 25%",
        "bo 0 B 0 B -",
        "ID Name Token Memory Quota Swapped Device Queue State",
        "3 new bo 0 B - 0 B 50% 1,200 needs device",
        "2 fit ann 3.0 GiB 8.0 GiB 0 B 25% 0 running",
        "1 nb ann 0 B - 1.0 GiB 0% 0 idle 6m",
        "4 cut bo 0 B - 0 B 0% 0 lost",
    ]
    assert as_dict(now)["pools"] == [
        {"device_ids": [0, 1], "bytes_in_use": 3 * GIB, "bytes_limit": 12 * GIB}
    ]


def both_views(status, width):
    return totals(SERVER, status, width), activity(SERVER, None, Sample(status, 0), width)


@pytest.mark.parametrize("width", [60, 80, 120])
@pytest.mark.parametrize(
    "pattern", ["ann@a-long-host-name train.py --lr 0.01 #4100{}", "my-long-sweep-{}-" + "on-" * 30]
)
def test_shortened_names_still_tell_a_sweeps_runs_apart(pattern, width):
    now = Sample(report(*(session("7", pattern.format(run), "ann") for run in range(4))), 0)
    rows = lines(activity(SERVER, None, now, width), width)[-4:]
    assert len(set(rows)) == 4


def test_names_stay_text():
    status = report({"name": HOSTILE, "token": HOSTILE}, tokens=[{"name": HOSTILE}])
    for view in both_views(status, 200):
        assert "".join(lines(view)).count(SPELLED) == 3


@settings(max_examples=40)
@given(
    st.lists(st.text("a 模😀\u0301\t\u202e", max_size=200), min_size=2, max_size=2),
    st.integers(60, 150),
)
def test_no_name_breaks_the_table(names, width):
    sessions = [session("7", name, name, bytes_in_use=GIB) for name in names]
    for view in both_views(report(*sessions), width):
        shown = lines(view, width)
        heading, *rows = shown[shown.index("") + 1 :]
        assert len(rows) == 2
        column_end = heading.index("Memory") + len("Memory")
        assert [cell_len(row[: row.index("GiB") + 3]) for row in rows] == [column_end] * 2
        assert max(map(cell_len, shown)) <= width


@pytest.mark.parametrize("height", [18, 24, 50])
def test_what_does_not_fit_the_screen_is_counted(height):
    status = report(
        *({"id": f"s{n}", "bytes_in_use": n} for n in range(512)),
        tokens=[{"name": f"t{n}"} for n in range(40)],
        pools=[{"device_ids": [n]} for n in range(8)],
    )
    shown = lines(activity(SERVER, None, Sample(status, 0), 80, height), 80)
    sessions = [line for line in shown if line.startswith("s")]
    assert len(shown) == height
    assert sessions[0].startswith("s511")
    assert shown[-1] == f"and {512 - len(sessions)} more sessions"


def test_a_pipe_gets_one_whole_plain_view(shared_server, monkeypatch):
    monkeypatch.setenv("OUTBOARD_NAME", "模" + "n" * 150 + HOSTILE)
    monkeypatch.delenv("COLUMNS", raising=False)
    with outboard.connect(shared_server.address):
        result = run_command(*OUTBOARD, "top", PYTHONIOENCODING="ascii", **shared_server.home)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("?" + "n" * 150 + SPELLED) == 1
    assert "\x1b" not in result.stdout


def test_a_pipe_with_an_interval_gets_views_until_it_closes(shared_server):
    with subprocess.Popen(
        [*OUTBOARD, "top", "--interval", "100ms"],
        env=environment(**shared_server.home),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as top:
        views = (line for line in top.stdout if line.startswith(b"Outboard"))
        assert len([next(views) for _ in range(3)]) == 3
        top.stdout.close()
        assert top.stderr.read() == b""


def watch_in_a_terminal(server, stop):
    """Calls `stop` after two views. Returns the exit code and what follows the live screen."""
    ours, theirs = pty.openpty()
    modes = termios.tcgetattr(theirs)
    with (
        os.fdopen(ours, "r+b", 0) as terminal,
        subprocess.Popen(
            [*OUTBOARD, "top", "--interval", "0.1"],
            env=environment(TERM="xterm", OUTBOARD_ADDRESS=server.address),
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
        ) as top,
    ):
        os.close(theirs)
        try:
            shown = b""
            while shown.count(b"Outboard") < 2:
                shown += terminal.read(1 << 16)
            stop(top, terminal)
            with contextlib.suppress(OSError):  # how Linux says that the other side has closed
                while more := terminal.read(1 << 16):
                    shown += more
            top.wait()
        finally:
            top.kill()
        assert termios.tcgetattr(terminal) == modes
    screen, _, after = shown.partition(LEAVE_SCREEN)
    assert ENTER_SCREEN in screen
    assert SHOW_CURSOR in shown
    return top.returncode, after.replace(SHOW_CURSOR, b"").decode()


@pytest.mark.parametrize(
    "stop",
    [
        lambda top, terminal: terminal.write(b"xq"),
        lambda top, terminal: top.send_signal(signal.SIGINT),
        lambda top, terminal: top.terminate(),
    ],
    ids=["q", "Ctrl-C", "SIGTERM"],
)
def test_it_leaves_the_terminal_as_it_was(shared_server, stop):
    assert watch_in_a_terminal(shared_server, stop) == (0, "")


def test_it_says_so_when_the_server_goes_away(own_server):
    code, message = watch_in_a_terminal(own_server, lambda *_: own_server.stop())
    assert (code, message.count("\n")) == (1, 1)
    assert f"the Outboard server at {own_server.parsed}" in message
