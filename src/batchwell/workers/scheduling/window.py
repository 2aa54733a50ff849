"""How many batches are drawn ahead of the training loop, and how many are sent at once. No I/O."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

_MOST_STEPS = 16  # of widening, each by the size that it began with
_CALM_REVIEWS = 25  # with no straggler, after which it narrows by one step
_LEAST_BATCHES_IN_A_REVIEW = 32

_GROUP = 8
_QUICK_BATCH = 0.002  # seconds; at a slower pace, a message for each costs next to nothing
_LARGEST_GROUPED_BATCH = 1 << 20


@dataclass(slots=True)
class Window:
    """It begins as torch's, with `prefetch` batches for each worker. Two things make it larger.

    Behind a straggler it widens, so that the other workers have something to do. And where small batches
    follow each other quickly, tasks go out in groups, because a message costs the trainer more than a batch.
    """

    workers: int
    prefetch: int
    may_widen: bool = False
    may_group: bool = False
    most_size: int = sys.maxsize
    """It does not grow past this, whatever memory allows."""
    size: int = field(init=False)
    group: int = 1
    """Tasks in one message to a worker."""
    seconds_per_batch: float = 0.0
    """At the last review."""
    _steps: int = 0
    _calm_reviews: int = 0

    def __post_init__(self) -> None:
        self._resize()

    @property
    def depth(self) -> int:
        """How many tasks a worker should hold, where it is free to take any."""
        return self.prefetch + self._room_for_groups()

    @property
    def review_every(self) -> int:
        """Batches. So many that a backlog, which is delivered in no time, does not pass for the pace."""
        return max(2 * self.size, _LEAST_BATCHES_IN_A_REVIEW)

    def widen(self, most_batches: int) -> bool:
        """Workers are idle behind a straggler. False if it cannot grow."""
        self._calm_reviews = 0
        most_batches = min(most_batches, self.most_size)
        step = self.workers * self.prefetch
        if not self.may_widen or self._steps == _MOST_STEPS or self.size + step > most_batches:
            return False
        self._steps += 1
        self._resize()
        return True

    def review(self, seconds_per_batch: float, batch_bytes: float, most_batches: int) -> None:
        """Fit it to how the last `review_every` batches went."""
        most_batches = min(most_batches, self.most_size)
        self.seconds_per_batch = seconds_per_batch
        self._calm_reviews += 1
        if self._steps and (self._calm_reviews >= _CALM_REVIEWS or self.size > most_batches):
            self._steps, self._calm_reviews = self._steps - 1, 0
        is_worth_grouping = seconds_per_batch < _QUICK_BATCH and batch_bytes <= _LARGEST_GROUPED_BATCH
        self.group = _GROUP if self.may_group and is_worth_grouping else 1
        self._resize()
        if self.size > most_batches:
            self.group = 1
            self._resize()

    def _room_for_groups(self) -> int:
        """For one group that is being worked on, and the next."""
        return 2 * (self.group - 1)

    def _resize(self) -> None:
        self.size = self.workers * (self.depth + self._steps * self.prefetch)
