"""Which part of each global step belongs to one rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchwell.order.coverage import Spans


class Step(NamedTuple):
    """One rank's batch."""

    positions: Sequence[int]
    indices: Any
    """A list, or whatever the user's batch sampler gave."""
    covers: Spans
    """The positions that all ranks together take in this step."""
    padding: int = 0
    """How many samples at the end only fill up the step."""
    checksum: int = 0
    """Of a sampler's output in this step, to tell whether a replay of it is faithful."""


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int = 0
    world_size: int = 1
    pad: bool = True
    drop_last: bool = False
    in_blocks: bool = False

    def share(self, group: Spans) -> tuple[Sequence[int], int]:
        """This rank's positions of a global batch, and how many of them, at the end, are padding.

        Every step takes a whole global batch, so what all ranks have consumed is always a prefix of the
        epoch. Padding takes the positions that follow the group.
        """
        whole: Sequence[int] = (
            range(*group[0]) if len(group) == 1 else [position for span in group for position in range(*span)]
        )
        rows = self.rows(len(whole))
        mine = whole[rows.start : rows.stop : rows.step]
        beyond = [whole[-1] + 1 + row - len(whole) for row in rows[len(mine) :]]
        return ([*mine, *beyond] if beyond else mine), len(beyond)

    def rows(self, count: int) -> range:
        """This rank's rows of a global batch of `count`. Those from `count` on are padding."""
        count += -count % self.world_size if self.pad else 0
        if not self.in_blocks:
            return range(self.rank, count, self.world_size)
        each, extra = divmod(count, self.world_size)
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def count_steps(self, units: int, per_rank: int = 1) -> int:
        """How many steps this rank takes when `units` are dealt out `per_rank` at a time."""
        full, rest = divmod(units, per_rank * self.world_size)
        return full + (not self.drop_last and rest > (0 if self.pad else self.rank))
