"""From the path that a user gives to the file that describes the checkpoint."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path, PureWindowsPath

from google.protobuf import text_format

from outboard_proto import errors
from outboard_proto.formats.bundle_pb2 import CheckpointState
from outboard_server.checkpoints import bundle, safetensors
from outboard_server.checkpoints.checkpoint import Checkpoint, Entries
from outboard_server.checkpoints.data_dir import DataDir, File, quote

MAX_STATE_BYTES = 4 << 20

# What a folder stands for: the first kind that it has. Hidden files and lone shards never count.
_IN_FOLDER = [
    r"model\.safetensors",
    r"model\.safetensors\.index\.json",
    r"[^.].*\.safetensors\.index\.json",
    r"(?!.*-\d+-of-\d+\.safetensors)[^.].*\.safetensors",
    r"saved_model\.pb(txt)?",
    r"checkpoint",
    r"[^.].*\.index",
]
_OTHER_FORMATS = {
    b"\x93NUMPY": "a NumPy array",
    b"PK\x03\x04": "a zip archive, as .npz, .keras and PyTorch files are",
    b"\x89HDF\r\n": "an HDF5 file, as Keras weights are",
    b"GGUF": "a GGUF file",
    **dict.fromkeys((bytes([0x80, version]) for version in range(2, 6)), "a Python pickle"),
}
_ROOTED = re.compile(r"[/\\]|[A-Za-z]:[/\\]|[A-Za-z][\w+.-]*://")  # POSIX, Windows or a URL


def open_checkpoint(data_dir: Path, path: str) -> Checkpoint:
    """Read the names, dtypes and shapes of the checkpoint at `path` under `data_dir`.

    Blocks on the disk. Every size is checked against the files, so a spec is safe to allocate by.
    """
    return Checkpoint(path, _read(_locate(DataDir(data_dir), path)))


def _locate(root: DataDir, path: str) -> File:
    if not root.exists(path):
        return root.file(f"{path}.index" if root.exists(f"{path}.index") else path)
    if not root.is_folder(path):
        return root.file(path)
    names = root.names_in(path)
    for pattern in _IN_FOLDER:
        found = [name for name in names if re.fullmatch(pattern, name)]
        paths = [posixpath.join(path, name) for name in found]
        paths = [candidate for candidate in paths if not root.is_folder(candidate)]
        if len(paths) > 1:
            raise errors.InvalidArgument(
                f"{quote(path)} holds {len(paths)} checkpoints; name one of {quote(paths)}"
            )
        if paths:
            return root.file(paths[0])
    raise errors.NotFound(
        f"the folder {quote(path)} holds no safetensors or TensorFlow checkpoint, "
        f"only {quote(names)}"
    )


def _read(file: File) -> Entries:
    name = posixpath.basename(file.path)
    if name == "checkpoint":
        return bundle.read_bundle(_latest_index(file))
    if name in ("saved_model.pb", "saved_model.pbtxt"):
        return bundle.read_bundle(file.neighbour("variables/variables.index"))
    if shard := re.fullmatch(r"(.*)\.data-\d{5}-of-\d{5}", name):
        return bundle.read_bundle(file.neighbour(f"{shard[1]}.index"))
    if name.endswith(".index"):
        return bundle.read_bundle(file)
    if name.endswith(".json"):
        return safetensors.read_shards(file)
    _check_format(file)
    return safetensors.read_file(file)


def _check_format(file: File) -> None:
    """A sound file of another format is not damaged."""
    head = file.read(0, min(file.size, 9))
    if head[7:] == b"\0{" or head.startswith(b"version "):  # safetensors, or a Git LFS pointer
        return
    kind = next((kind for magic, kind in _OTHER_FORMATS.items() if head.startswith(magic)), None)
    if kind or not file.path.endswith(".safetensors"):
        raise errors.Unimplemented(
            f"{file} is {kind or 'of an unknown format'}, and the server reads only safetensors "
            "and TensorFlow checkpoints; convert it, or load it in your program and upload it"
        )


def _latest_index(state: File) -> File:
    """Follow TensorFlow's `checkpoint` file, whose text may name folders outside ours."""
    try:
        text = state.read_all(MAX_STATE_BYTES).decode("utf-8-sig")
        prefix = text_format.Merge(text, CheckpointState()).model_checkpoint_path
    except UnicodeDecodeError as error:
        raise state.damaged(f"byte {error.start} is not UTF-8; save it as UTF-8") from None
    except text_format.ParseError as error:  # its message would quote the line
        raise state.damaged(
            f'line {error.GetLine()} is not of the form model_checkpoint_path: "PREFIX"'
        ) from None
    if not prefix:
        raise state.damaged("it has no model_checkpoint_path")
    index = f"{prefix}.index"
    if not _ROOTED.match(index):
        return state.neighbour(index)
    # The folder has often been copied since, so the bundle beside this file comes first.
    try:
        return state.neighbour(PureWindowsPath(index).name)
    except errors.NotFound:
        if (inside := state.data_dir.relative(index)) is None:
            raise
    return state.neighbour(inside, from_root=True)
