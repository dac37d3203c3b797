"""The safetensors format: a length, a JSON header, then every tensor's bytes with no gaps.

The safetensors library cannot serve here. It returns arrays that it allocates itself, which the
device would have to copy, and does not tell where a tensor's bytes lie. By default it also maps
the file, so that one cut short while open would end the server with SIGBUS.
"""

from __future__ import annotations

import json
from typing import Any

from outboard_proto import dtypes, errors
from outboard_server.checkpoints.checkpoint import Entries, Piece, Stored, Unreadable, checked_spec
from outboard_server.checkpoints.data_dir import File, quote

MAX_JSON_BYTES = 100_000_000  # the format's own limit for a header

# F6_E2M3 and F6_E3M2 are absent, since the format does not say how their bits are packed.
DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def read_file(file: File) -> Entries:
    header, start = _read_header(file)
    header.pop("__metadata__", None)
    entries: Entries = {}
    spans = []
    for name, fields in header.items():
        match fields:
            case {"dtype": str(code), "shape": [*lengths], "data_offsets": [begin, end]} if (
                all(type(number) is int and number >= 0 for number in (*lengths, begin, end))
                and name.encode(errors="replace").decode() == name  # JSON allows lone surrogates
            ):
                spans.append((begin, end, name))
                entries[name] = _entry(file, name, code, lengths, start + begin, end - begin)
            case _:
                raise file.damaged(f"the entry {quote(name)} is malformed: {quote(fields)}")
    position = 0
    for begin, end, name in sorted(spans):
        if begin != position or end < begin:
            raise file.damaged(
                f"{quote(name)} spans bytes {quote(begin)} to {quote(end)} of the data, "
                f"but the tensor before it ends at {quote(position)}"
            )
        position = end
    if position != file.size - start:
        raise file.damaged(
            f"its header describes {quote(position)} bytes of data, "
            f"but it holds {file.size - start}"
        )
    return entries


def read_metadata(file: File) -> dict[str, str]:
    metadata = _read_header(file)[0].get("__metadata__")
    if not isinstance(metadata, dict) or not all(type(text) is str for text in metadata.values()):
        raise file.damaged("it has no metadata of the kind that safetensors allows")
    return metadata


def read_shards(index: File) -> Entries:
    """Read the tensors that a `*.safetensors.index.json` assigns to its neighbours."""
    weight_map = _parse_object(index, index.read_all(MAX_JSON_BYTES)).get("weight_map")
    if not isinstance(weight_map, dict) or not all(type(v) is str for v in weight_map.values()):
        raise index.damaged('it needs a "weight_map" from tensor names to file names')
    files = {shard: index.neighbour(shard) for shard in dict.fromkeys(weight_map.values())}
    shards = {file: read_file(file) for file in dict.fromkeys(files.values())}
    entries: Entries = {}
    for name, shard in weight_map.items():
        if name not in shards[files[shard]]:
            raise index.damaged(f"it places {quote(name)} in {files[shard]}, which lacks it")
        entries[name] = shards[files[shard]][name]
    return entries


def _read_header(file: File) -> tuple[dict[str, Any], int]:
    """The header, and where the data starts."""
    head = file.read(0, min(file.size, 32))
    if head.startswith(b"version https://git-lfs"):
        raise errors.DataLoss(f"{file} is only a Git LFS pointer; fetch it with `git lfs pull`")
    length = int.from_bytes(head[:8], "little")
    if length > min(MAX_JSON_BYTES, file.size - 8):
        raise errors.DataLoss(
            f"{file} is damaged or not a safetensors file: "
            f"it has {file.size} bytes, and states a header of {length}"
        )
    return _parse_object(file, file.read(8, length)), 8 + length


def _parse_object(file: File, text: bytes) -> dict[str, Any]:
    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members and members[key] != value:
                raise file.damaged(f"its JSON gives {quote(key)} two different values")
            members[key] = value
        return members

    try:
        value = json.loads(text, object_pairs_hook=unambiguous)
    except (ValueError, RecursionError) as error:
        raise file.damaged(f"its JSON is invalid: {error}") from None
    if not isinstance(value, dict):
        raise file.damaged("its JSON is not an object")
    return value


def _entry(
    file: File, name: str, code: str, lengths: list[int], offset: int, size: int
) -> Stored | Unreadable:
    if code not in DTYPES:
        return Unreadable(code)
    spec = checked_spec(file, name, lengths, dtypes.parse(DTYPES[code]))
    nibbles = code == "F4"
    if spec.nbytes != (2 * size if nibbles else size):
        raise file.damaged(f"{quote(name)} is {spec}, which does not take {quote(size)} bytes")
    return Stored(spec, (Piece(file, offset, nibbles=nibbles),))
