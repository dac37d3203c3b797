"""Nested lists, tuples and dicts, as flat lists. None is a place with no leaf."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from typing import Any

from outboard_proto.errors import InvalidArgument


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    if not isinstance(tree, list | tuple):
        return [] if tree is None else [tree]
    return [leaf for branch in tree for leaf in leaves(branch)]


def rebuild(like: Any, values: Iterator[Any]) -> Any:
    """A tree shaped like `like`, whose leaves are the next values."""
    if isinstance(like, dict):
        return {key: rebuild(branch, values) for key, branch in like.items()}
    if not isinstance(like, list | tuple):
        return None if like is None else next(values)
    branches = [next(values) if each is LEAF else rebuild(each, values) for each in like]
    if hasattr(like, "_fields"):  # a named tuple
        return type(like)(*branches)
    return branches if isinstance(like, list) else tuple(branches)


LEAF = object()


def outline(tree: Any) -> Any:
    """The tree's shape, which keeps none of its leaves alive."""
    return rebuild(tree, iter(lambda: LEAF, None))


def match(shape: Any, tree: Any, found: list[Any]) -> None:
    """Add to `found` what `tree` has in the place of each leaf of an outline."""
    if shape is LEAF:
        found.append(tree)
    elif isinstance(shape, dict) and isinstance(tree, dict) and shape.keys() == tree.keys():
        for key, branch in shape.items():
            match(branch, tree[key], found)
    elif isinstance(shape, list | tuple) and isinstance(tree, list | tuple):
        if len(shape) != len(tree):
            raise InvalidArgument(f"expected {len(shape)} values, but got {len(tree)}")
        for branch, given in zip(shape, tree, strict=True):
            if branch is LEAF:
                found.append(given)
            else:
                match(branch, given, found)
    elif shape is not None or tree is not None:
        wanted = f"the keys {list(shape)}" if isinstance(shape, dict) else type(shape).__name__
        got = (
            f"the keys {reprlib.repr(list(tree))}"
            if isinstance(tree, dict)
            else type(tree).__name__
        )
        raise InvalidArgument(f"expected {wanted}, but got {got}")
