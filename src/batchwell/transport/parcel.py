"""What both ends agree on: the state word at the start of a slot, and the description of a packed batch."""

from __future__ import annotations

from typing import Any, NamedTuple

from batchwell.memory.mapping import PAGE

# Only the worker moves a slot away from FREE, and only the trainer away from BUSY, so no lock is needed.
FREE, BUSY, RETIRED = 0, 1, 2
HEADER = PAGE
NO_SLOT = -1
_CACHE_LINE = 64

SMALL = 64 << 10
"""Arrays below this are copied out of the slot, so that a kept label does not keep its images."""


class Parcel(NamedTuple):
    """A packed batch: its arrays, a table of them, and a pickle of everything else up to `size`."""

    slot: int
    """Its number among the worker's slots, or NO_SLOT."""
    capacity: int
    table_offset: int
    """The table has an offset and a size for each array, as 64-bit integers."""
    pickle_offset: int
    size: int
    dropped: tuple[int, ...]
    """Slots that the worker has given up since its last parcel."""
    is_new: bool
    """The slot's descriptor travels with this parcel."""
    content: Any = None
    """The bytes themselves, where there is no shared memory."""


def aligned(offset: int, size: int) -> int:
    """Where an array goes. Large ones start on a page, so that each can be freed by itself."""
    unit = PAGE if size >= SMALL else _CACHE_LINE
    return rounded_up(offset, unit)


def rounded_up(number: int, unit: int) -> int:
    """The first multiple of `unit` from `number` on."""
    return (number + unit - 1) // unit * unit
