"""The order that is all our own: `range(length)`, shuffled or not. It starts anywhere at no cost."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from batchwell.order.coverage import Coverage
from batchwell.order.order import Dealing, Order, Walk
from batchwell.order.permutation import Permutation
from batchwell.order.position import Position
from batchwell.order.shard import Shard, Step

_BLOCK = 16384  # positions shuffled at once, to spread NumPy's cost per call


class PermutedOrder(Order):
    """A sequence of the samples that depends on the seed and the epoch alone."""

    def count_steps(self, epoch: int, position: Position) -> int:
        return self.dealing.shard.count_steps(len(self.dataset), self.dealing.batch_size or 1)

    def is_complete(self, epoch: int, position: Position) -> bool:
        return bool(position.done) and self._is_nothing_left(len(self.dataset) - position.done.count)

    def walk(self, epoch: int, position: Position, snapshot_every: int = 1) -> Walk | None:
        if self.is_complete(epoch, position):
            return None
        length = len(self.dataset)
        shuffle = Permutation(length, self.seed or 0, epoch) if self.shuffle else None
        steps = _steps(length, self.dealing, self.dealing.shard, shuffle, position.done)
        return Walk(position._replace(has_begun=True), steps, lambda at, index: range(length))


def _steps(
    length: int, dealing: Dealing, shard: Shard, shuffle: Permutation | None, done: Coverage
) -> Iterator[Step]:
    batch_size = dealing.batch_size or 1
    global_size = batch_size * shard.world_size
    groups = done.remaining_in_groups(length, global_size)
    if shard.drop_last:
        groups = itertools.islice(groups, (length - done.count) // global_size)
    steps_at_once = 4  # grows, so that the first batch is not kept waiting
    while block := [(group, *shard.share(group)) for group in itertools.islice(groups, steps_at_once)]:
        steps_at_once = min(4 * steps_at_once, max(_BLOCK // max(batch_size, 16), 1))
        wrapped = np.concatenate([_as_array(positions) for _, positions, _ in block]) % length
        indices = wrapped // dealing.repeats
        if shuffle is not None:
            indices = shuffle[indices]
        start = 0
        for group, positions, padding in block:
            if positions:
                yield Step(positions, indices[start : start + len(positions)].tolist(), group, padding)
            start += len(positions)


def _as_array(positions: Sequence[int]) -> np.ndarray:
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, positions.step, dtype=np.int64)
    return np.array(positions, np.int64)
