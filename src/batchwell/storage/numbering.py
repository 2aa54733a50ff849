"""Names with numbers in them, which sort otherwise as text: day10 comes before day2."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any


def out_of_order(paths: Sequence[str]) -> str | None:
    """In words, the first place at which the paths are not in the order of their numbers."""
    for in_use, by_number in zip(paths, sorted(paths, key=_with_numbers), strict=True):
        if in_use != by_number:
            return f"A pattern's matches are sorted as text, so {in_use} comes before {by_number}"
    return None


def _with_numbers(path: str) -> list[Any]:
    parts: list[Any] = re.split(r"([0-9]+)", path)
    parts[1::2] = map(int, parts[1::2])
    return parts
