"""Sizes and durations, as people type and read them.

The libraries for this guess where they should refuse: humanfriendly reads `8Gi` as 8 * 10^9 and
`8 goats` as 8 GB, and pydantic reads `8,5GB` as 8 bytes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import typer

from outboard_proto.errors import InvalidArgument

MAX_SIZE = (1 << 63) - 1
MAX_DAYS = 365
_MAX_LENGTH = 64

# As in coreutils: G and GiB are powers of 1024, and GB is a power of 1000.
_BYTES: dict[str, Fraction | int] = dict.fromkeys(("", "b", "byte", "bytes"), 1) | {
    unit: base**power
    for power, word in enumerate(("kilo", "mega", "giga", "tera", "peta"), 1)
    for units, base in (
        (f"{word[0]} {word[0]}i {word[0]}ib {word[:2]}bibyte {word[:2]}bibytes", 1024),
        (f"{word[0]}b {word}byte {word}bytes", 1000),
    )
    for unit in units.split()
}
_SECONDS: dict[str, Fraction | int] = {
    unit: seconds
    for units, seconds in (
        ("ms msec msecs millisecond milliseconds", Fraction(1, 1000)),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    )
    for unit in units.split()
}

_QUOTES = " \ufeff\"'\u2018\u2019\u201c\u201d"
_TERM = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+) ?([^\W\d_]*) ?")
_MISTAKES = {
    r"^$": "it is empty",
    r"^[-\u2212]": "it is negative",
    r"[0-9],[0-9]": "a comma could mark decimals or thousands, so use a point or nothing",
    r"[0-9.]e[-+]?[0-9]": "it has an exponent",
    r"%": "a percentage is not accepted",
    r"^(?!\.?[0-9])": "it does not start with a number",
}


def parse_size(text: str) -> int:
    """In bytes, rounded down."""
    try:
        terms = _terms(text, _BYTES)
        if len(terms) > 1:
            raise ValueError("it has more than one number")
        ((number, unit),) = terms
        size = number * _BYTES[unit]
        if _BYTES[unit] == 1 and size.denominator != 1:
            raise ValueError("it is not a whole number of bytes")
        if not unit and 0 < size < 1024:  # nobody means 8 bytes by `--memory 8`
            raise ValueError(f"it lacks a unit (for bytes, that is {size}B)")
        if size > MAX_SIZE:
            raise ValueError("it is 2^63 bytes or more")
    except ValueError as cause:
        raise _refusal(text, "size", cause, "8GiB, 1.5GB or 512m") from None
    return int(size)


def parse_duration(text: str) -> float:
    """In seconds, which is also what a number alone means."""
    try:
        terms = _terms(text, _SECONDS | {"": 1})
        if len(terms) > 1 and not all(unit for _, unit in terms):
            raise ValueError("one of its numbers has no unit")
        scales = [_SECONDS[unit or "s"] for _, unit in terms]
        if scales != sorted(set(scales), reverse=True):
            raise ValueError("its units must go from larger to smaller")
        seconds = sum(number * scale for (number, _), scale in zip(terms, scales, strict=True))
        if seconds > MAX_DAYS * _SECONDS["d"]:
            raise ValueError(f"it is more than {MAX_DAYS} days")
    except ValueError as cause:
        raise _refusal(text, "duration", cause, "90s, 5m, 1h30m or 500ms") from None
    return float(seconds)


def _terms(text: str, units: Mapping[str, object]) -> list[tuple[Fraction, str]]:
    """Each number with its unit. A ValueError gives the cause."""
    rest = " ".join(text.split()).strip(_QUOTES).lower().removeprefix("+")
    if len(rest) > _MAX_LENGTH:
        raise ValueError(f"it is longer than {_MAX_LENGTH} characters")
    for pattern, cause in _MISTAKES.items():
        if re.search(pattern, rest):
            raise ValueError(cause)
    terms = []
    while rest:
        if not (term := _TERM.match(rest)):
            raise ValueError(f"{rest[0]!r} does not belong in it")
        if term[2] not in units:
            raise ValueError(f"the unit {term[2]!r} is unknown")
        terms.append((Fraction(term[1]), term[2]))
        rest = rest[term.end() :]
    return terms


def _refusal(text: str, kind: str, cause: ValueError, examples: str) -> InvalidArgument:
    shown = repr(text) if len(text) <= _MAX_LENGTH else "this"
    return InvalidArgument(f"{shown} is not a {kind}: {cause}; write it like {examples}")


def format_duration(seconds: float) -> str:
    """In whole units of the largest that fits."""
    unit = next((unit for unit in "dhm" if seconds >= _SECONDS[unit]), "s")
    return f"{int(seconds / _SECONDS[unit])}{unit}"


def size_option(variable: str | None, help: str, default: str) -> Any:
    return _option(parse_size, "SIZE", variable, help, default)


def duration_option(variable: str | None, help: str, default: str, least: float = 0) -> Any:
    def parse(text: str) -> float:
        if (seconds := parse_duration(text)) < least:
            raise InvalidArgument(f"it is at least {least:g}s, not {seconds:g}s")
        return seconds

    return _option(parse, "TIME", variable, help, default)


def _option(
    parse: Callable[[str], float], metavar: str, variable: str | None, help: str, default: str
) -> Any:
    def parser(value: str | float) -> float:
        if not isinstance(value, str):  # the option's default
            return value
        try:
            return parse(value)
        except InvalidArgument as error:  # this way, the message names the flag
            raise typer.BadParameter(str(error)) from None

    return typer.Option(
        envvar=variable, parser=parser, metavar=metavar, help=help, show_default=default
    )
