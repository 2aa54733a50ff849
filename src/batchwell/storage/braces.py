"""Braces in a path, as a shell and WebDataset read them: "{train,val}-{000..127}.tar"."""

from __future__ import annotations

import re

from batchwell.base.errors import DataError

MOST_PATHS = 1_000_000

_INNERMOST = re.compile(r"\{([^{}]*)\}")
_NUMBERS = re.compile(r"([0-9]{1,18})\.\.([0-9]{1,18})")


def expand_braces(pattern: str) -> list[str]:
    """Each text that it stands for, in order. Braces with neither a comma nor a range stay as they are."""
    texts, start = [""], 0
    for braces in _INNERMOST.finditer(pattern):
        choices = _choices(braces[1], pattern)
        if len(texts) * len(choices) > MOST_PATHS:
            raise _too_many(pattern)
        before = pattern[start : braces.start()]
        texts, start = [text + before + choice for text in texts for choice in choices], braces.end()
    return [text + pattern[start:] for text in texts]


def _choices(inside: str, pattern: str) -> list[str]:
    if "," in inside:
        return inside.split(",")
    bounds = _NUMBERS.fullmatch(inside)
    if bounds is None:
        return [f"{{{inside}}}"]
    first, last = map(int, bounds.groups())
    if abs(last - first) >= MOST_PATHS:
        raise _too_many(pattern)
    is_padded = any(len(bound) > 1 and bound.startswith("0") for bound in bounds.groups())
    width = max(map(len, bounds.groups())) if is_padded else 0
    step = 1 if first <= last else -1
    return [str(number).zfill(width) for number in range(first, last + step, step)]


def _too_many(pattern: str) -> DataError:
    name = pattern.partition("?")[0].rpartition("/")[2]  # all of a URL might show its secrets
    return DataError(f"{name}: the braces stand for more than {MOST_PATHS:,} paths")
