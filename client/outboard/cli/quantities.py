"""Sizes and durations, as people type them."""

from __future__ import annotations

from typing import Any

import humanfriendly
import typer


def parse_size(text: str) -> int:
    return int(humanfriendly.parse_size(str(text)))


def parse_duration(text: str) -> float:
    return float(humanfriendly.parse_timespan(str(text)))


def size_option(variable: str | None, help: str, default: str) -> Any:
    return typer.Option(
        envvar=variable, parser=parse_size, metavar="SIZE", help=help, show_default=default
    )


def duration_option(variable: str | None, help: str, default: str) -> Any:
    return typer.Option(
        envvar=variable, parser=parse_duration, metavar="TIME", help=help, show_default=default
    )
