"""Seeded variations on the table's cases. Many are invalid, and many sit at an edge."""

import random
from dataclasses import replace

import numpy as np

from op_cases import CASES, Case
from outboard_server import ops
from outboard_server.ops.dtype_sets import STANDARD


def of_dtypes(name):
    """The op's first case, once in each dtype that it allows."""
    case = next(case for case in CASES if case.op == name)
    typed = [entry for entry in ops.SIGNATURES[name].inputs if entry.group == "T"]
    form = case.as_inputs(ops.SIGNATURES[name])
    slots = ops.bind(name, form.attributes, len(form.inputs)).slots
    for dtype in (typed[0].dtypes or STANDARD) if typed else ():
        inputs = [
            _convert(x, dtype) if slot.group == "T" else x
            for x, slot in zip(form.inputs, slots, strict=True)
        ]
        yield Case(name, tuple(inputs), form.attributes)


def _convert(x, dtype):
    if x.dtype == dtype:
        return x
    if dtype.kind in "iu" and x.dtype.kind == "f":
        return np.asarray(np.round(abs(x) * 2) + 1).astype(dtype)
    return np.asarray(abs(x) if dtype.kind == "u" else x).astype(dtype)


def of_shapes(name, count):
    """Calls with other lengths, ranks and numbers in their attributes."""
    chance = random.Random(name)
    cases = [case for case in CASES if case.op == name]
    for _ in range(count):
        case = chance.choice(cases)
        case = Case(name, case.inputs, case.attributes)
        for _ in range(chance.randint(1, 2)):
            changes = [_swap_length, _change_input] * bool(case.inputs)
            changes += [_change_attribute] * 2 * bool(case.attributes)
            case = chance.choice(changes)(case, chance)
        yield case


def _swap_length(case, chance):
    """Change one length wherever it occurs, which tends to keep the call valid."""
    old = chance.choice([length for x in case.inputs for length in x.shape] or [0])
    new = chance.choice([0, 1, 1, 2, 4])
    inputs = [_resize(x, [new if n == old else n for n in x.shape]) for x in case.inputs]
    return replace(case, inputs=tuple(inputs))


def _change_input(case, chance):
    inputs, i = list(case.inputs), chance.randrange(len(case.inputs))
    inputs[i] = _resize(inputs[i], _change_list(list(inputs[i].shape), range(4), chance))
    return replace(case, inputs=tuple(inputs))


def _resize(x, shape):
    return np.resize(x if x.size else np.ones(1, x.dtype), shape)


def _change_list(items, choices, chance):
    i = chance.randint(0, len(items))
    dropped, added = chance.choice([(1, 1), (1, 1), (1, 0), (0, 1)])
    return [*items[:i], *[chance.choice(choices)] * added, *items[i + dropped :]]


def _change_attribute(case, chance):
    name = chance.choice(list(case.attributes))
    value = case.attributes[name]
    if isinstance(value, bool):
        value = not value
    elif isinstance(value, int):
        value = chance.randrange(16) if name.endswith("mask") else chance.randint(-4, 4)
    elif isinstance(value, list) and all(isinstance(item, int) for item in value):
        value = _change_list(value, range(-3, 5), chance)
    elif name in ("start", "limit", "delta", "paddings"):
        value = np.asarray(value)
        value = (value + chance.randint(-2, 2)).astype(value.dtype)
    return replace(case, attributes={**case.attributes, name: value})
