"""Which positions of an epoch have been delivered."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

Spans = tuple[tuple[int, int], ...]


@dataclass(frozen=True, slots=True)
class Coverage:
    """Sorted (start, stop) spans that do not touch. Delivery in order keeps it at one span, a prefix."""

    spans: Spans = ()

    def __bool__(self) -> bool:
        return bool(self.spans)

    @property
    def count(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    @property
    def is_prefix(self) -> bool:
        """Whether it is the epoch's first positions, with no gap."""
        return len(self.spans) == 1 and self.spans[0][0] == 0

    def plus(self, spans: Iterable[tuple[int, int]]) -> Coverage:
        """With these spans added."""
        merged: list[tuple[int, int]] = []
        for start, stop in sorted((*self.spans, *spans)):
            if merged and start <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
            elif stop > start:
                merged.append((start, stop))
        return Coverage(tuple(merged))

    def after(self, spans: Spans) -> Coverage:
        """The same for one step's spans, and quicker in the usual case that they extend a prefix."""
        if len(self.spans) == len(spans) == 1 and self.spans[0][1] == spans[0][0]:
            return Coverage(((self.spans[0][0], spans[0][1]),))
        return self.plus(spans)

    def holds(self, position: int) -> bool:
        return any(start <= position < stop for start, stop in self.spans)

    def gaps(self, length: int) -> Iterator[tuple[int, int]]:
        """What is left of `range(length)`."""
        position = 0
        for start, stop in (*self.spans, (length, length)):
            if min(start, length) > position:
                yield position, min(start, length)
            position = stop

    def remaining_in_groups(self, length: int, size: int) -> Iterator[Spans]:
        """What is left of `range(length)`, `size` positions at a time. The last group may be short."""
        group: list[tuple[int, int]] = []
        room = size
        for start, stop in self.gaps(length):
            while stop - start >= room:
                yield (*group, (start, start + room))
                start, group, room = start + room, [], size
            if stop > start:
                group.append((start, stop))
                room -= stop - start
        if group:
            yield tuple(group)
