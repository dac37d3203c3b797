"""Seeded damage to bytes, text, JSON and protobuf messages."""

import json
import resource
import signal
from contextlib import contextmanager

import psutil
from google.protobuf.descriptor import FieldDescriptor

NUMBERS = [0, 1, 2, 3, 7, 64, 65, 255, 1 << 16, -1, -2]
NUMBERS += [(1 << bits) + offset for bits in (31, 32, 40, 56, 62, 63, 64) for offset in (-1, 0)]
NUMBERS += [-(1 << 31), -(1 << 63)]
WORDS = ["", " ", "a", ".", "..", "/", "\0", "\n", "%", "%00", "é", "İ", "²", "٣", "\u202e", "~"]
WORDS += ["@", ":", "?", "[", "]", "=", "-", "1e9", "9" * 5000, "a" * 2000, "[" * 2000, "F32"]


@contextmanager
def capped(process, more_bytes):
    """Limit a process's heap, its private mappings included, to so much more than it has."""
    before = process.rlimit(resource.RLIMIT_DATA)
    process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + more_bytes, before[1]))
    try:
        yield
    finally:
        process.rlimit(resource.RLIMIT_DATA, before)


class Overdue(BaseException):
    pass


def check_all(parse, inputs, refusal):
    """Each input must be parsed or refused, in 5 s of CPU time and 512 MiB. Returns both counts."""

    def overdue(*_):
        raise Overdue

    counts, before = [0, 0], signal.signal(signal.SIGVTALRM, overdue)
    try:
        with capped(psutil.Process(), 512 << 20):
            for given in inputs:
                signal.setitimer(signal.ITIMER_VIRTUAL, 5)
                try:
                    parse(given)
                    counts[0] += 1
                except BaseException as error:
                    if not isinstance(error, refusal) or getattr(error, "code", 0) == 13:
                        error.add_note(f"The input was {given!r:.3000}")
                        raise
                    counts[1] += 1
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    return counts


def _splice(chance, whole, insertion):
    for _ in range(chance.choice([1, 1, 1, 2, 4])):
        start = chance.randint(0, len(whole))
        end = start + chance.choice([0, 1, 1, 1, 2, 8, len(whole)])
        piece = chance.choice([insertion(), insertion(), whole[:0], whole[start:end] * 2])
        if chance.random() < 0.5:  # keeping the length keeps the offsets that follow
            end = start + len(piece)
        whole = whole[:start] + piece + whole[end:]
    return whole


def damage_bytes(chance, data):
    def insertion():
        number = (chance.choice(NUMBERS) % (1 << 64)).to_bytes(8, "little")
        return chance.choice([chance.randbytes(1), number[:1], number, b"\xff" * 9 + b"\1"])

    return _splice(chance, data, insertion)


def damage_text(chance, text):
    return _splice(chance, text, lambda: chance.choice([*WORDS, "\ud800", text]))


def damage_json(chance, value):
    """A copy with one part replaced or dropped. It also enters text that is itself JSON."""
    if isinstance(value, str) and value.startswith(("[{", '{"')) and chance.random() < 0.9:
        return json.dumps(damage_json(chance, json.loads(value)))
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.08:
        others = [None, True, 1.5, float("inf"), float("nan"), [], {}, [value], {"a": value}]
        others += ["\ud800", "token", "object", "O", "V8", "i4,i4", [0, 1 << 62], [-1], [None]]
        return chance.choice(chance.choice([NUMBERS, WORDS, others]))
    copy = value.copy()
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.1:
        del copy[key]
    else:
        copy[key] = damage_json(chance, value[key])
    return copy


def damage_message(chance, message, numbers=(), words=(), depth=0):
    """Change one field in place, mostly among those that are set."""
    present = [field for field, _ in message.ListFields()]
    fields = present if present and chance.random() < 0.7 else message.DESCRIPTOR.fields
    if not fields:
        return
    field = chance.choice(list(fields))
    value, kind = getattr(message, field.name), field.message_type

    def descend(inner):
        inner.SetInParent()
        if depth < 8:
            damage_message(chance, inner, numbers, words, depth + 1)

    def scalar(field):
        return _scalar(chance, field, numbers, words)

    if chance.random() < 0.08:
        message.ClearField(field.name)
    elif kind and kind.GetOptions().map_entry:
        key, entry = chance.choice([*sorted(value), scalar(kind.fields[0])]), kind.fields[1]
        descend(value[key]) if entry.message_type else value.update({key: scalar(entry)})
    elif kind and field.is_repeated:
        descend(chance.choice(value) if value and chance.random() < 0.8 else value.add())
    elif kind:
        descend(value)
    elif not field.is_repeated:
        new = scalar(field)
        if isinstance(value, bytes) and value:
            new = damage_bytes(chance, value)
        setattr(message, field.name, new)
    elif value and chance.random() < 0.6:
        value[chance.randrange(len(value))] = scalar(field)
    else:
        value.extend([scalar(field)] * chance.choice([1, 1, 2, 70]))


_RANGES = {
    FieldDescriptor.CPPTYPE_INT32: range(-(1 << 31), 1 << 31),
    FieldDescriptor.CPPTYPE_INT64: range(-(1 << 63), 1 << 63),
    FieldDescriptor.CPPTYPE_UINT32: range(1 << 32),
    FieldDescriptor.CPPTYPE_UINT64: range(1 << 64),
}


def _scalar(chance, field, numbers, words):
    if field.enum_type:
        return chance.choice([*field.enum_type.values_by_number, 99])
    if field.type == field.TYPE_BYTES:
        return chance.randbytes(chance.choice([0, 1, 4, 16]))
    if field.type == field.TYPE_STRING:
        return chance.choice(chance.choice([words or WORDS, WORDS]))
    if field.type == field.TYPE_BOOL:
        return chance.random() < 0.5
    if (allowed := _RANGES.get(field.cpp_type)) is None:
        return chance.choice([0, -1, 0.5, 1e38, float("inf"), float("nan")])
    return chance.choice(
        [each for each in chance.choice([numbers or NUMBERS, NUMBERS]) if each in allowed]
    )
