"""Where a loader stands: what has been delivered, and where the next pass begins."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field, replace
from typing import Any

from batchwell.order.budget import Limits
from batchwell.order.coverage import Coverage
from batchwell.workers.stream_reading import LoadedOnce
from batchwell.workers.task import Bookmark


@dataclass(frozen=True, slots=True)
class BatchInfo:
    """`loader.last_batch`. An iterable dataset has no `indices` or `padding`: both are None."""

    epoch: int
    step: int
    indices: list[Any] | None
    padding: list[bool] | None


@dataclass(slots=True)
class Draws:
    """What a pass without a seed took from the random generators, so that it can be replayed."""

    base_seed: int | None = None
    snapshots: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Place:
    """A point in an epoch."""

    epoch: int = 0
    step: int = 0
    done: Coverage = field(default_factory=Coverage)
    sampler_batches: int = 0
    """How many of a batch sampler's batches all ranks together have delivered."""
    checksum: int | None = 0
    errors: int = 0
    sampler_epoch: int | None = None
    draws: Draws = field(default_factory=Draws)
    packed_for: Limits | None = None
    bookmarks: list[Bookmark] = field(default_factory=list)
    turn: int = 0
    is_loaded: bool = False
    steps_to_skip: int = 0
    """For frameworks that resume by a count of steps, and not from our state."""

    def copy(self) -> Place:
        draws = Draws(self.draws.base_seed, dict(self.draws.snapshots))
        return replace(self, draws=draws, bookmarks=list(self.bookmarks))


class Ledger:
    """Shared by a loader, its samplers and its iterators, so that none of them has to refer to the loader."""

    def __init__(self) -> None:
        self.upcoming = Place()
        """Where the next pass begins."""
        self.current = self.upcoming
        """What `state_dict` describes."""
        self.times_set = 0
        self.passes = 0
        self.left_unfinished = False
        self.last_batch: BatchInfo | None = None
        self.followers: list[Any] = []
        """The user's samplers that have a `set_epoch` of their own."""
        self.seen_sampler_epoch: int | None = None
        self.newest_delivered: Place | None = None
        self.loaded_once = LoadedOnce()
        self.kept_base_seed: int | None = None
        """That of the newest workers."""

    def set_epoch(self, epoch: int) -> None:
        epoch = operator.index(epoch)
        if epoch < 0:
            raise ValueError(f"the epoch must not be negative, but is {epoch}")
        for sampler in self.followers:
            sampler.set_epoch(epoch)
        self.adopt_epoch(epoch)

    def adopt_epoch(self, epoch: int) -> None:
        self.left_unfinished = False
        if epoch != self.upcoming.epoch:
            self.begin_at(Place(epoch))
        elif epoch != self.current.epoch:
            self.current = self.upcoming

    def begin_at(self, place: Place) -> None:
        self.upcoming = self.current = place
        self.left_unfinished = False
        self.times_set += 1
