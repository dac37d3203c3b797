"""Regenerate the protocol's stubs or, with --check, fail if they are out of date."""

import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parents[1] / "proto"


def generate(target: Path) -> None:
    sources = sorted(str(path) for path in ROOT.rglob("*.proto"))
    if protoc.main(
        ["protoc", f"-I{ROOT}", f"--python_out={target}", f"--pyi_out={target}", *sources]
    ):
        sys.exit("protoc failed")


def stubs(folder: Path) -> dict[Path, str]:
    paths = [*folder.rglob("*_pb2.py"), *folder.rglob("*_pb2.pyi")]
    return {path.relative_to(folder): path.read_text() for path in paths}


def check() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        differing = stubs(Path(scratch)).items() ^ stubs(ROOT).items()
    if stale := sorted({str(path) for path, _ in differing}):
        sys.exit(f"Out of date: {', '.join(stale)}. Run `make stubs`.")


if __name__ == "__main__":
    check() if sys.argv[1:] == ["--check"] else generate(ROOT)
