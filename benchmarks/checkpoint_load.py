"""Time a server's load of a checkpoint beside plain reads of its files; print Markdown (Linux).

A load is `session.checkpoint(...).read_all()`, until every tensor is on the device.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

import outboard
from peers.servers import outboard_server
from workloads import status_bytes

TARGET = 0.7
BLOCK_BYTES = 16 << 20


def write_sample(folder: Path) -> None:
    """1 GiB in 64 tensors."""
    from safetensors.numpy import save_file

    block = np.random.default_rng(0).random(BLOCK_BYTES // 4, np.float32)
    save_file({f"layer.{i}": block + i for i in range(64)}, folder / "model.safetensors")


def read_and_keep(files: list[Path]) -> object:
    blocks = []
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto((block := np.empty(BLOCK_BYTES, np.uint8)).data):
                blocks.append(block)
    return blocks


def read_and_discard(files: list[Path]) -> None:
    buffer = bytearray(1 << 20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def seconds(way: Callable[[], object], files: list[Path], is_cold: bool) -> float:
    for path in files if is_cold else ():
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = perf_counter()
    kept = way()
    elapsed = perf_counter() - start
    del kept  # freeing is not part of a read
    return elapsed


def report_memory(session: outboard.Session, server: Path) -> None:
    """Run first, before the server's allocator holds freed memory to hide a copy in."""
    checkpoint = session.checkpoint("")
    sizes = [spec.nbytes for spec in checkpoint.specs.values()]
    session.tensor(0).wait()
    (server / "clear_refs").write_text("5")  # resets the high-water mark
    before = status_bytes([server], "VmRSS")
    checkpoint.read_all(progress=False)
    extra = status_bytes([server], "VmHWM") - before - sum(sizes) * (session.platform == "cpu")
    print(
        f"{sum(sizes) / 1e9:.2f} GB onto {session.platform}. Server's peak host memory besides "
        f"the loaded tensors: {max(extra, 0) / max(sizes):.2f} of the largest.\n"
    )


def report_speed(session: outboard.Session, files: list[Path], rounds: int) -> None:
    total = sum(path.stat().st_size for path in files)
    ways: list[Callable[[], object]] = [
        lambda: session.checkpoint("").read_all(progress=False),
        lambda: read_and_keep(files),
        lambda: read_and_discard(files),
    ]
    print("| Page cache | Load, GB/s | Plain read into memory | Plain read, discarded |")
    print("| --- | --- | --- | --- |")
    for cache in "cold", "warm":
        rates: list[list[float]] = [[] for _ in ways]
        for _ in range(rounds):
            for samples, way in zip(rates, ways, strict=True):
                session.sync()  # the last load's tensors are freed
                samples.append(total / seconds(way, files, cache == "cold") / 1e9)
        ours, *plain = map(median, rates)
        cells = (
            f"{rate:.2f} (load: {ours / rate:.0%}, {'met' if ours >= TARGET * rate else 'MISSED'})"
            for rate in plain
        )
        print(f"| {cache} | {ours:.2f} | {' | '.join(cells)} |")
    print(f"\nThe target is {TARGET:.0%} of a plain read.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, nargs="?", help="holds one checkpoint and no more (default: a sample)"
    )
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if (folder := args.folder) is None:
            (folder := Path(scratch, "data")).mkdir()
            write_sample(folder)
        files = [path for path in folder.rglob("*") if path.is_file()]
        with (
            outboard_server(Path(scratch), "--data-dir", str(folder)) as pid,
            outboard.connect() as session,
        ):
            report_memory(session, Path(f"/proc/{pid}"))
            report_speed(session, files, args.rounds)


if __name__ == "__main__":
    main()
