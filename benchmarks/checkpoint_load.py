"""Time the checkpoint reader beside plain reads of the same files, and print Markdown (Linux)."""

from __future__ import annotations

import argparse
import os
import tracemalloc
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from outboard_server.checkpoints import open_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder that holds one checkpoint and no more")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    files = [path for path in args.folder.rglob("*") if path.is_file()]
    total = sum(path.stat().st_size for path in files)

    def load() -> None:
        checkpoint = open_checkpoint(args.folder, "")
        for name, spec in checkpoint.specs.items():
            checkpoint.read_into(name, np.empty(spec.known_shape, spec.dtype))

    def read_into_memory() -> None:
        for path in files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(np.empty(64 << 20, np.uint8).data):
                    pass

    def read_and_discard() -> None:
        buffer = bytearray(1 << 20)
        for path in files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def evict() -> None:
        for path in files:
            with path.open("rb") as file:
                os.fdatasync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    print("| Page cache | Reader, GB/s | Plain read into new arrays | Plain read, discarded |")
    print("| --- | --- | --- | --- |")
    for cache in "cold", "warm":
        rates: list[list[float]] = [[], [], []]
        for _ in range(args.rounds):
            for samples, way in zip(rates, (load, read_into_memory, read_and_discard), strict=True):
                if cache == "cold":
                    evict()
                start = perf_counter()
                way()
                samples.append(total / (perf_counter() - start) / 1e9)
        ours, *plain = map(median, rates)
        cells = (f"{rate:.2f} (reader: {ours / rate:.0%})" for rate in plain)
        print(f"| {cache} | {ours:.2f} | {' | '.join(cells)} |")

    largest = max(spec.nbytes for spec in open_checkpoint(args.folder, "").specs.values())
    tracemalloc.start()
    load()
    peak = tracemalloc.get_traced_memory()[1]
    print(f"\n{total / 1e9:.2f} GB. Peak allocation: {peak / largest:.3f} of the largest tensor.")


if __name__ == "__main__":
    main()
