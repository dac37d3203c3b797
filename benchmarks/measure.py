"""Measure one configuration of one peer, and print a line of JSON. compare.py runs this."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from catalog import PEERS, Entry
from peers.interface import Peer
from workloads import TINY, WORKLOADS, Figures, Setting, check


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        nargs="+",
        choices=WORKLOADS,
        default=list(WORKLOADS),
        metavar="WORKLOAD",
        help="of %(choices)s (default: all)",
    )
    parser.add_argument(
        "--budget", type=float, default=1.5, help="seconds for a measurement (default: %(default)s)"
    )
    parser.add_argument(
        "--no-namespace",
        action="store_true",
        help="where `unshare` is not permitted; only for peers that listen on loopback alone",
    )


def confine_to_loopback(entry: Entry, no_namespace: bool) -> None:
    """Execute this program again in a network namespace that has only loopback."""
    os.environ["RES_OPTIONS"] = "attempts:0"  # no DNS: PyTorch reverse-resolves its peers
    if no_namespace and entry.binds_loopback:
        return
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return
    if no_namespace:
        sys.exit(f"{entry.title} may listen on every interface, so it needs the namespace.")
    unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    shell = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.call(["env", *unshare, *shell, "true"]):
        sys.exit("Cannot make a network namespace with `unshare` and `ip`; see --no-namespace.")
    os.execvp("unshare", [*unshare, *shell, sys.executable, *sys.argv])


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed as a package)"


def measure(peer: Peer[Any], names: list[str], setting: Setting) -> Figures:
    peer.connect()
    with contextlib.closing(peer):
        check(peer.get(peer.add_one(peer.put(TINY))), TINY + 1)
        figures: Figures = {"device": peer.device()}
        for name in names:
            time.sleep(0.3)  # let the deferred frees of earlier work drain
            figures |= WORKLOADS[name](peer, setting)
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("configuration", nargs="?", help="default: the peer's first")
    parser.add_argument("--model", type=Path, help="distilgpt2's folder (default: random weights)")
    add_shared_options(parser)
    args = parser.parse_args()
    entry = PEERS[args.peer]
    label = args.configuration or next(iter(entry.configurations))
    if label not in entry.configurations:
        parser.error(f"the configurations of {args.peer} are {', '.join(entry.configurations)}")
    configuration = entry.configurations[label]
    names = [name for name in WORKLOADS if name in args.only and name in configuration.workloads]

    confine_to_loopback(entry, args.no_namespace)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the server is ended too
    for variable in "OUTBOARD_ADDRESS", "OUTBOARD_TOKEN":  # or "local" JAX would be remote
        os.environ.pop(variable, None)
    os.environ.update(configuration.env)
    peer = importlib.import_module(f"peers.{entry.module}").Client(**configuration.options)
    record = {
        "peer": args.peer,
        "configuration": label,
        "versions": {name: _version(name) for name in peer.packages},
    }
    with tempfile.TemporaryDirectory() as scratch, peer.serve(Path(scratch)) as server:
        record |= measure(peer, names, Setting(args.budget, server, args.model))
    print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
