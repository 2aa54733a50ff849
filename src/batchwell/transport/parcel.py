"""What both ends agree on: the state word at the start of a slot, and the description of a packed batch."""

from __future__ import annotations

from typing import Any, NamedTuple

from batchwell.memory.mapping import PAGE

# Only the worker moves a slot away from FREE, and only the trainer away from BUSY, so no lock is needed.
FREE, BUSY, RETIRED = 0, 1, 2
HEADER = PAGE

SMALL = 64 << 10
"""Arrays below this are copied out of the slot, so that a kept label does not keep its images."""


class Parcel(NamedTuple):
    """A packed batch: its arrays, and a pickle of everything else at `pickle_offset:size`."""

    slot: int
    capacity: int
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
    unit = PAGE if size >= SMALL else 64
    return -(-offset // unit) * unit
