"""A user's batch sampler, with the end of its epoch as Accelerate makes it for several ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from batchwell.order.sampler_steps import PaddedBatch


class DealtBatches:
    """The batches of all ranks in turn, so that the loader's own sharding gives each rank its own."""

    def __init__(self, batches: Any, world_size: int, is_split: bool, is_even: bool) -> None:
        """If `is_split`, each of the user's batches is a whole step's, and not one rank's."""
        if is_split and batches.batch_size % world_size:
            raise ValueError(f"split_batches needs a batch_size that is a multiple of {world_size}")
        self.batch_sampler = self.__wrapped__ = batches
        self.batch_size: int = batches.batch_size // world_size if is_split else batches.batch_size
        self._world_size = world_size
        self._batches_in_a_step = 1 if is_split else world_size
        self._drops_last = getattr(batches, "drop_last", False)
        self._is_even = is_even

    @staticmethod
    def can_deal(sampler: Any) -> bool:
        """Whether it is a batch sampler that tells the size of its batches."""
        return isinstance(getattr(sampler, "batch_size", None), int)

    def __iter__(self) -> Iterator[list[Any]]:
        batches, first_step = iter(self.batch_sampler), None
        while step := [list(each) for each in itertools.islice(batches, self._batches_in_a_step)]:
            first_step = first_step or step
            is_full = len(step) == self._batches_in_a_step and len(step[-1]) >= self.batch_sampler.batch_size
            if is_full and len(step) == self._world_size:
                yield from step
            elif is_full or not self._drops_last:
                yield from self._cut(step, first_step)

    def __len__(self) -> int:
        count = len(self.batch_sampler)
        if self._drops_last:
            return count // self._batches_in_a_step * self._world_size
        if self._is_even or self._batches_in_a_step == 1:
            return math.ceil(count / self._batches_in_a_step) * self._world_size
        return count

    def _cut(self, step: list[list[Any]], first_step: list[list[Any]]) -> Iterator[list[Any]]:
        """A short step is filled up with the epoch's first indices."""
        indices = list(itertools.chain(*step))
        filling = itertools.cycle(itertools.chain(*first_step))
        for rank in range(self._world_size):
            batch = PaddedBatch(indices[rank * self.batch_size : (rank + 1) * self.batch_size])
            if self._is_even:
                batch.padding = self.batch_size - len(batch)
                batch += itertools.islice(filling, batch.padding)
            if batch:
                yield batch if batch.padding else list(batch)
