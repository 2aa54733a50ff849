"""An epoch that a sampler produces from its start: sharded and resumed by counting what goes by."""

from __future__ import annotations

import itertools
import operator
import zlib
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np

from batchwell.order.coverage import Coverage, Spans
from batchwell.order.shard import Shard, Step

_HEAD = 256  # how many of the epoch's first items are remembered, as padding and as substitutes
_SKIP_AT_ONCE = 1 << 16
_CHECKED_EVERY = 8  # positions; a sampler that has gone astray differs nearly everywhere
CHECKSUM_MODULUS = 1 << 61


class SamplerStream:
    """The steps of one pass over a sampler, or over a batch sampler when `batch_size` is None."""

    def __init__(self, items: Iterator[Any], batch_size: int | None, shard: Shard) -> None:
        self.skipped_checksum = 0
        """Of the positions that were passed over as already delivered."""
        self.has_more = False
        """Whether anything was left for any rank."""
        self._items = items
        self._batch_size = batch_size
        self._shard = shard
        self._head: list[Any] = []
        self._head_size = max(_HEAD, shard.world_size)
        self._ahead: deque[Any] = deque()
        self._position = 0

    def steps(self, done: Coverage) -> Iterator[Step]:
        return (
            self._of_batches(done) if self._batch_size is None else self._of_indices(done, self._batch_size)
        )

    def first_indices(self) -> list[Any]:
        """Some indices that this sampler is known to allow; the same whenever it is asked."""
        more = list(itertools.islice(self._items, self._head_size - len(self._head)))
        self._head += more
        self._ahead += more
        head = self._head[:_HEAD]
        return head if self._batch_size else [index for batch in head for index in batch]

    def _take(self, count: int) -> list[Any]:
        taken = [self._ahead.popleft() for _ in range(min(count, len(self._ahead)))] if self._ahead else []
        fresh = list(itertools.islice(self._items, count - len(taken)))
        if len(self._head) < self._head_size:
            self._head += fresh[: self._head_size - len(self._head)]
        return taken + fresh if taken else fresh

    def _of_indices(self, done: Coverage, batch_size: int) -> Iterator[Step]:
        shard = self._shard
        size = batch_size * shard.world_size
        for wanted in done.remaining_in_groups(1 << 62, size):
            items: list[Any] = []
            spans, checksum = [], 0
            for start, stop in wanted:
                self._skip_to(start)
                taken = self._take(stop - start)
                self._position += len(taken)
                items += taken
                checksum += checksum_of(taken[-start % _CHECKED_EVERY :: _CHECKED_EVERY])
                spans += [(start, start + len(taken))] if taken else []
            if not items or (shard.drop_last and len(items) < size):
                return
            self.has_more = True
            positions, padding = shard.share(tuple(spans))
            rows = shard.rows(len(items))
            indices = items[rows.start : rows.stop : rows.step]
            indices += [self._head[(row - len(items)) % len(self._head)] for row in rows[len(indices) :]]
            if indices:
                yield Step(positions, indices, tuple(spans), padding, checksum)

    def _skip_to(self, position: int) -> None:
        while taken := self._take(min(position - self._position, _SKIP_AT_ONCE)):
            checked = taken[-self._position % _CHECKED_EVERY :: _CHECKED_EVERY]
            self.skipped_checksum = (self.skipped_checksum + checksum_of(checked)) % CHECKSUM_MODULUS
            self._position += len(taken)

    def _of_batches(self, done: Coverage) -> Iterator[Step]:
        shard = self._shard
        batches = self._remaining_batches(done)
        while group := list(itertools.islice(batches, shard.world_size)):
            self.has_more = True
            covers: Spans = tuple((start, stop) for start, stop, _ in group)
            checksum = sum(checksum_of(batch) for _, _, batch in group)
            if shard.rank < len(group):
                start, _, batch = group[shard.rank]
                yield Step(range(start, start + len(batch)), batch, covers, 0, checksum)
            elif shard.pad:
                batch = self._head[(shard.rank - len(group)) % len(self._head)]
                start = self._position + shard.rank * len(batch)
                yield Step(range(start, start + len(batch)), batch, covers, len(batch), checksum)

    def _remaining_batches(self, done: Coverage) -> Iterator[tuple[int, int, Any]]:
        while taken := self._take(1):
            batch = taken[0] if isinstance(taken[0], Sized) else list(taken[0])
            start = self._position
            self._position += max(len(batch), 1)  # an empty batch is a step too
            if done and done.holds(start):
                self.skipped_checksum = (self.skipped_checksum + checksum_of(batch)) % CHECKSUM_MODULUS
            else:
                yield start, self._position, batch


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
