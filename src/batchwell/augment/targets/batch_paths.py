"""Addressing the parts of a nested batch."""

from __future__ import annotations

import copy
from typing import Any

Key = str | int
Path = tuple[Any, ...]
"""The keys and positions that lead from a batch to one of its parts."""


def part_at(batch: Any, path: Path) -> Any:
    """What `path` leads to."""
    for key in path:
        batch = batch[key]
    return batch


def replaced(container: Any, path: Path, part: Any) -> Any:
    """A copy of `container` with `part` at `path`."""
    if not path:
        return part
    if isinstance(container, tuple):
        make = getattr(type(container), "_make", tuple)  # a named tuple keeps its type
        return make(replaced(list(container), path, part))
    result = copy.copy(container)
    result[path[0]] = replaced(container[path[0]], path[1:], part)
    return result


def top_key(batch: Any, key: Key) -> Key:
    """With a negative position counted from the front. Raises if the batch has no such part."""
    batch[key]
    if isinstance(batch, list | tuple) and isinstance(key, int):
        return key % len(batch)
    return key


def shared_depth(one: Path, other: Path) -> int:
    """How many containers below the batch hold both."""
    return max(depth for depth in range(len(one) + 1) if one[:depth] == other[:depth])


def spelled(path: Path) -> str:
    """As Python would, for a message."""
    return "batch" + "".join(f"[{key!r}]" for key in path)
