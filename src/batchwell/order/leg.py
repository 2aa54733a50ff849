"""A stretch of an epoch in which the ranks stay the same."""

from __future__ import annotations

from typing import NamedTuple

from batchwell.order.shard import Shard


class Leg(NamedTuple):
    """From position `start` on, `world_size` ranks take `run` positions each, in turn."""

    start: int
    world_size: int
    run: int

    def share(self, rank: int, stop: int) -> int:
        """How many of its positions before `stop` are this rank's."""
        rounds, rest = divmod(stop - self.start, self.run * self.world_size)
        return rounds * self.run + min(max(rest - rank * self.run, 0), self.run)


def legs_from(earlier: tuple[Leg, ...], done: int, shard: Shard) -> tuple[Leg, ...]:
    """The epoch's legs once `shard`'s ranks go on from position `done`. Ranks that stay keep their leg."""
    run = 1
    if shard.world_size > 1:
        run = shard.block or 1
    legs = tuple(leg for leg in earlier if leg.start < done)
    if legs and (legs[-1].world_size, legs[-1].run) == (shard.world_size, run):
        return legs
    return (*legs, Leg(done, shard.world_size, run))


def check_legs(legs: tuple[Leg, ...], done: int) -> None:
    """Raises ValueError unless these legs can have led to position `done`."""
    starts = [leg.start for leg in legs]
    are_in_order = starts == sorted(set(starts)) and starts[:1] == [0] and starts[-1] <= done
    if done and not (are_in_order and all(0 < leg.world_size <= 1 << 20 and leg.run for leg in legs)):
        raise ValueError(f"the state is damaged (the history of its ranks is {list(map(tuple, legs))})")
