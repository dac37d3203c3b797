"""Write LevelDB tables with valid checksums, so that damage gets past them to the parser."""

import struct

import google_crc32c


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def record(key, value, shared=0):
    return varint(shared) + varint(len(key)) + varint(len(value)) + key + value


def block(records):
    return b"".join(records) + struct.pack("<II", 0, 1)


def _with_trailer(contents, compression=0):
    contents += bytes([compression])
    crc = google_crc32c.value(contents)
    return contents + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def table(blocks, compression=0, repeat=1):
    body, locations = b"", []
    for contents in blocks:
        locations += [record(b"k", varint(len(body)) + varint(len(contents)))] * repeat
        body += _with_trailer(contents, compression)
    index = block(locations)
    footer = (b"\0\0" + varint(len(body)) + varint(len(index))).ljust(40, b"\0")
    return body + _with_trailer(index) + footer + bytes.fromhex("57fb808b247547db")


def table_of(entries):
    """One block for each entry."""
    return table([block([record(key, value)]) for key, value in sorted(entries.items())])
