"""Showing other people's text on a terminal."""

from __future__ import annotations


def printable(text: str) -> str:
    """Spell out control characters, so that none acts as an escape code."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
