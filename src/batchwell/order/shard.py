"""Which part of each global step belongs to one rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchwell.order.coverage import Spans
from batchwell.order.own_state import OwnState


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
    sampler_state: OwnState | None = None
    """The sampler's own, after it gave this step."""
    ends_sampler: bool = False


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank among several, and what happens at the end of an epoch."""

    rank: int = 0
    world_size: int = 1
    pad: bool = True
    drop_last: bool = False
    block: int = 0
    """If not 0, each rank takes a run of that many rows, and a short last step is padded to full size."""
    parts_neighbours: bool = False
    """Whether neighbouring positions go to different ranks in spite of `block`, in every full step."""

    def share(self, group: Spans) -> tuple[Sequence[int], int]:
        """This rank's positions of a global batch, and how many of them, at the end, are padding.

        Every step takes a whole global batch, so what all ranks have consumed is always a prefix of the
        epoch. Padding takes the positions that follow the group.
        """
        whole: Sequence[int] = range(*group[0])
        if len(group) > 1:
            whole = [position for span in group for position in range(*span)]
        rows = self.rows(len(whole))
        mine = whole[rows.start : rows.stop : rows.step]
        beyond = [whole[-1] + 1 + row - len(whole) for row in rows[len(mine) :]]
        return ([*mine, *beyond] if beyond else mine), len(beyond)

    def rows(self, count: int) -> range:
        """This rank's rows of a global batch of `count`. Those from `count` on are padding."""
        is_strided = self.parts_neighbours and count == self.block * self.world_size
        if self.block and not is_strided:
            rows = range(self.rank * self.block, (self.rank + 1) * self.block)
            return rows if self.pad else range(rows.start, min(rows.stop, count))
        if self.pad:
            count += -count % self.world_size
        return range(self.rank, count, self.world_size)

    def count_steps(self, units: int, per_rank: int = 1) -> int:
        """How many steps this rank takes when `units` are dealt out `per_rank` at a time."""
        full, rest = divmod(units, per_rank * self.world_size)
        has_short_step = rest > 0 and not self.drop_last and len(self.rows(rest)) > 0
        return full + has_short_step

    def count_units(self, units: int, per_rank: int) -> int:
        """How many of `units` this rank gets, padding included, if no step is dropped."""
        full, rest = divmod(units, per_rank * self.world_size)
        return full * per_rank + (len(self.rows(rest)) if rest else 0)
