"""Amounts of memory as users write them."""

from __future__ import annotations

import re

_PREFIXES = ("", "K", "M", "G", "T")


def parse_size(size: object) -> int | None:
    """The bytes that a number or a text such as "512M" or "8 GiB" stands for. None if it is neither."""
    parsed = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]?)(?:I?B)?", str(size).strip().upper())
    if not parsed:
        return None
    number, prefix = parsed.groups()
    return int(float(number) * 1024 ** _PREFIXES.index(prefix))
