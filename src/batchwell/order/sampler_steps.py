"""Cutting a sampler's output into one rank's steps, by counting what goes by."""

from __future__ import annotations

import itertools
import operator
import zlib
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np

from batchwell.order.coverage import Coverage, Spans
from batchwell.order.own_state import OwnState
from batchwell.order.position import CHECKSUM_MODULUS
from batchwell.order.sampler_run import SamplerRun
from batchwell.order.shard import Shard, Step

_HEAD = 256  # how many of the epoch's first items are remembered, as padding and as substitutes
_SKIP_AT_ONCE = 1 << 16
_CHECKED_EVERY = 8  # positions; a sampler that has gone astray differs nearly everywhere
_ENDLESS = 1 << 62


class PaddedBatch(list[Any]):
    """A batch sampler's batch whose last `padding` samples only fill it up."""

    padding = 0


class SamplerSteps:
    """The steps of one pass over a sampler, or over a batch sampler when `batch_size` is None."""

    def __init__(self, run: SamplerRun, batch_size: int | None, shard: Shard) -> None:
        self.run = run
        self.skipped_checksum = 0
        """Of the positions that were passed over as already delivered."""
        self.has_more = False
        """Whether anything was left for any rank."""
        self.has_jumped = False
        self.units_taken = 0
        """Indices, or a batch sampler's batches."""
        self._batch_size = batch_size
        self._shard = shard
        self._head: list[Any] = []
        self._head_size = max(_HEAD, shard.world_size * max(shard.block, 1))
        self._ahead: deque[Any] = deque()
        self._position = 0

    @property
    def has_read_ahead(self) -> bool:
        """Whether the sampler has given items that no step holds yet."""
        return bool(self._ahead)

    def steps(self, done: Coverage) -> Iterator[Step]:
        """Those that `done` does not cover."""
        if self._batch_size is None:
            return self._of_batches(done)
        return self._of_indices(done, self._batch_size)

    def first_items(self) -> list[Any]:
        """Some that this sampler is known to allow; the same whenever it is asked."""
        self._ahead += self._draw(self._head_size - len(self._head))
        return self._head[:_HEAD]

    def ends_within(self, count: int) -> bool:
        """Whether no more than `count` items are left. Those are still given afterwards."""
        self._ahead += self._draw(max(count + 1 - len(self._ahead), 0))
        return len(self._ahead) <= count

    def pass_over(self, position: int) -> None:
        """Draw all before `position`, and note its checksum."""
        if self._batch_size is None:
            while self._position < position and (batch := self._take_batch()) is not None:
                self._note_skipped(batch[2])
            return
        while taken := self._take(min(position - self._position, _SKIP_AT_ONCE)):
            self._note_skipped(_checked_part(taken, self._position))
            self._position += len(taken)

    def pass_over_batches(self, count: int) -> Coverage:
        """Returns the positions that they held."""
        while self.units_taken < count and self._take_batch() is not None:
            pass
        return Coverage().plus([(0, self._position)])

    def jump_to(self, state: OwnState, position: int, units_taken: int) -> None:
        """Go on from the sampler's own state, which was taken at `position`."""
        self.run.start_from(state)
        self._position, self.units_taken, self.has_jumped = position, units_taken, True

    def _draw(self, count: int) -> list[Any]:
        drawn = self.run.take(count)
        if len(self._head) < self._head_size:
            self._head += drawn[: self._head_size - len(self._head)]
        return drawn

    def _take(self, count: int) -> list[Any]:
        taken = [self._ahead.popleft() for _ in range(min(count, len(self._ahead)))]
        taken += self._draw(count - len(taken))
        self.units_taken += len(taken)
        return taken

    def _take_batch(self) -> tuple[int, int, Any] | None:
        """(start, stop, batch)"""
        taken = self._take(1)
        if not taken:
            return None
        batch = taken[0] if isinstance(taken[0], Sized) else list(taken[0])
        start = self._position
        self._position += max(len(batch), 1)  # an empty batch is a step too
        return start, self._position, batch

    def _note_skipped(self, indices: Any) -> None:
        self.skipped_checksum = (self.skipped_checksum + checksum_of(indices)) % CHECKSUM_MODULUS

    def _of_indices(self, done: Coverage, batch_size: int) -> Iterator[Step]:
        shard = self._shard
        size = batch_size * shard.world_size
        for wanted in done.remaining_in_groups(_ENDLESS, size):
            items, spans, checksum = self._take_spans(wanted)
            if not items or (shard.drop_last and len(items) < size):
                return
            self.has_more = True
            positions, padding = shard.share(spans)
            rows = shard.rows(len(items))
            indices = items[rows.start : rows.stop : rows.step]
            indices += [self._head[(row - len(items)) % len(self._head)] for row in rows[len(indices) :]]
            if indices:
                yield Step(positions, indices, spans, padding, checksum)

    def _take_spans(self, wanted: Spans) -> tuple[list[Any], Spans, int]:
        """The items at these positions, the spans that they really fill, and their checksum."""
        items: list[Any] = []
        spans, checksum = [], 0
        for start, stop in wanted:
            if start > self._position:
                self.pass_over(start)
            taken = self._take(stop - start)
            self._position += len(taken)
            items += taken
            checksum += checksum_of(_checked_part(taken, start))
            if taken:
                spans.append((start, start + len(taken)))
        return items, tuple(spans), checksum

    def _of_batches(self, done: Coverage) -> Iterator[Step]:
        shard = self._shard
        batches = (each for each in iter(self._take_batch, None) if not (done and done.holds(each[0])))
        while group := list(itertools.islice(batches, shard.world_size)):
            self.has_more = True
            covers: Spans = tuple((start, stop) for start, stop, _ in group)
            checksum = sum(checksum_of(batch) for _, _, batch in group)
            if shard.rank < len(group):
                start, _, batch = group[shard.rank]
                padding = batch.padding if isinstance(batch, PaddedBatch) else 0
                yield Step(range(start, start + len(batch)), batch, covers, padding, checksum)
            elif shard.pad:
                batch = self._head[(shard.rank - len(group)) % len(self._head)]
                start = self._position + shard.rank * len(batch)
                yield Step(range(start, start + len(batch)), batch, covers, len(batch), checksum)


def _checked_part(indices: list[Any], start: int) -> list[Any]:
    return indices[-start % _CHECKED_EVERY :: _CHECKED_EVERY]


def checksum_of(indices: Any) -> int:
    """A sum, so that it does not depend on how the indices were grouped or delivered."""
    if type(indices) is list and set(map(type, indices)) == {int}:
        return int(sum(map(operator.mul, indices, indices)) + sum(indices)) % CHECKSUM_MODULUS
    return sum(map(_checksum_of_one, indices)) % CHECKSUM_MODULUS


def _checksum_of_one(index: Any) -> int:
    if isinstance(index, int | np.integer):
        return int(index) * (int(index) + 1)
    if isinstance(index, str):
        return zlib.crc32(index.encode("utf-8", "surrogatepass"))
    return checksum_of(index) if isinstance(index, list | tuple) else 0
