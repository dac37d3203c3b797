"""`outboard bench`."""

import json

from proxy import Proxy
from servers import OUTBOARD, run_command


def bench(address, *arguments):
    result = run_command(*OUTBOARD, "bench", "--seconds=50ms", *arguments, OUTBOARD_ADDRESS=address)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_it_sees_a_links_delay(server):
    with Proxy(server.address, delay=0.02) as proxy:
        report = json.loads(bench(proxy.address, "--json"))
    assert report["worst_round_trip_seconds"] >= report["round_trip_seconds"] >= 0.04
    assert report["transport"] == "grpc"
    assert [each["bytes"] for each in report["transfers"]] == [1024]  # too slow for more


def test_it_stays_within_a_quota(server):
    shown = bench(server.token("benchmarker", memory=2048))
    assert "An op and its fetch" in shown
    assert shown.splitlines()[-1].startswith("512 B")
