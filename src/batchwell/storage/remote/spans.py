"""From the byte ranges that are needed to the spans that are requested."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

Span = tuple[int, int]
"""A start, and the end that is not part of it."""

MERGE_GAP = 32 << 10  # fetching this much costs less than another request
LONGEST_SPAN = 4 << 20  # longer ranges are fetched in parts, side by side


def parts_of(offset: int, length: int, size: int) -> list[Span]:
    """The range as far as it lies within an object of `size` bytes, cut so that each part fits a span."""
    end = min(offset + length, size)
    if end <= offset:
        return []
    # At fixed places, so that the parts of a range lie within the parts of any range round it.
    cuts = range(offset - offset % LONGEST_SPAN + LONGEST_SPAN, end, LONGEST_SPAN)
    return list(itertools.pairwise([offset, *cuts, end]))


def merged(parts: Iterable[Span]) -> list[Span]:
    """Few spans, in rising order, such that each part lies wholly in one."""
    spans: list[Span] = []
    for start, end in sorted(parts):
        if spans and start - spans[-1][1] <= MERGE_GAP and end - spans[-1][0] <= LONGEST_SPAN:
            spans[-1] = spans[-1][0], max(spans[-1][1], end)
        else:
            spans.append((start, end))
    return spans
