"""One server for these tests, whose device they can hold up."""

import pytest

from servers import search_path
from watching import WatchedServer

# Loaded into the server. While a marker file exists, that part of it hangs, or is broken.
FAULTS = r"""
import os, pathlib, time
from outboard_server.host import Host
from outboard_server.monitoring import health
from outboard_server.worker import probe

folder = pathlib.Path(__file__).parent
health.HUNG_SECONDS, health.FRESH_SECONDS, health._LOOK_SECONDS = 0.5, 0.2, 0.05

def hang_while(marker):
    while (folder / marker).exists():
        time.sleep(0.01)

def hanging(marker, function):
    def call(*arguments):
        with (folder / f"{marker}-calls").open("a") as calls:
            calls.write(".")
        hang_while(marker)
        return 0 if (folder / f"{marker}-broken").exists() else function(*arguments)
    return call

probe._increment = hanging("device", probe._increment)
Host.status = hanging("locks", Host.status)
os.write(2, b"W0102 03:04:05.678 driver.cc:9] a driver's \x1b[31mwarning\n")
hang_while("start")
"""


@pytest.fixture(scope="session")
def faulty():
    """Puts the faults in a folder, and returns a server's arguments and variables."""

    def prepare(folder):
        (folder / "faults.py").write_text(FAULTS)
        return ("--ffi", "faults"), {"PYTHONPATH": search_path(folder)}

    return prepare


@pytest.fixture(scope="session")
def watched(tmp_path_factory, faulty):
    folder = tmp_path_factory.mktemp("watched")
    arguments, variables = faulty(folder)
    with WatchedServer(folder, *arguments, "--device-memory", "64MiB", env=variables) as server:
        server.wait_until_ok()
        yield server
        assert not [record for record in server.records() if "traceback" in record]
