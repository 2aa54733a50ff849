"""Batches of varying length that each stay within a budget. The packing is a stored format."""

from __future__ import annotations

import itertools
import math
import numbers
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.order.coverage import Coverage
from batchwell.order.permutation import Permutation, random_words
from batchwell.order.shard import Shard, Step

Indices = npt.NDArray[np.int64]

_BATCHES_SORTED_TOGETHER = 64  # padded measure: more gives less padding, and less varied batches
_SORT_JITTER = 0.04  # so that a small dataset does not give the same batches every epoch
_LOOK_AHEAD = 64  # summed measure: how far ahead a sample may be taken from to fill a gap
_FULL_ENOUGH = 0.95


@dataclass(frozen=True, slots=True)
class Limits:
    """What an epoch is packed for."""

    budgets: tuple[float, ...]
    most_samples: int | None
    least_batches: int = 0
    """An epoch that packs into fewer has its longest batches halved."""


class Budget:
    """Named sizes per sample, each with its measure and the most that a batch may hold of it."""

    def __init__(self, sizes: Any, budget: Any, measure: Any, most_samples: int | None) -> None:
        if isinstance(sizes, Mapping) != isinstance(budget, Mapping):
            raise ValueError("give `sizes` and `batch_budget` both as dicts with the same names, or neither")
        sizes, budget = (sizes, budget) if isinstance(sizes, Mapping) else ({"size": sizes}, {"size": budget})
        measure = measure if isinstance(measure, Mapping) else dict.fromkeys(sizes, measure)
        if not sizes or set(sizes) != set(budget) or not set(measure) <= set(sizes):
            raise ValueError(f"`sizes` names {list(sizes)}; `batch_budget` and `budget_measure` must too")
        self.names = sorted(sizes, key=str)
        for name in self.names:
            if not (isinstance(budget[name], numbers.Real) and 0 < budget[name] < math.inf):
                raise ValueError(f"batch_budget must be a positive number, not {budget[name]!r}")
            if measure.get(name, "sum") not in ("sum", "padded"):
                raise ValueError(f'budget_measure must be "sum" or "padded", not {measure[name]!r}')
        columns = [_checked_sizes(name, sizes[name]) for name in self.names]
        if len({len(column) for column in columns}) > 1:
            raise ValueError(f"the sizes {self.names} differ in length: {[len(each) for each in columns]}")
        self.sizes = np.stack(columns)
        self.padded = np.array([measure.get(name) == "padded" for name in self.names])
        self.limits = Limits(tuple(float(budget[name]) for name in self.names), most_samples)
        self.identity = zlib.crc32(self.sizes.astype("<f8").tobytes() + self.padded.tobytes())

    def oversized(self) -> Indices:
        """The samples that exceed the budget alone."""
        return np.flatnonzero((self.sizes > np.array(self.limits.budgets)[:, None]).any(axis=0))

    def room_beside(self, others: list[int]) -> npt.NDArray[np.float64]:
        """How large one more sample in this batch may be, in each size."""
        budgets = np.array(self.limits.budgets)
        unused = budgets - self.sizes[:, others].sum(axis=1)
        return np.asarray(np.where(self.padded, budgets / (len(others) + 1), unused))

    def pack(self, indices: Indices, limits: Limits, key: tuple[int, ...] | None) -> Packing:
        """Cut `indices` into batches. With a `key` they may be rearranged, to fill the batches better."""
        if key is None or not len(indices):
            return Packing(indices, np.fromiter(self._cut(indices, limits, top_up=False), np.int64))
        if not self.padded.any():
            indices = indices.copy()
            return Packing(indices, np.fromiter(self._cut(indices, limits, top_up=True), np.int64))
        indices = self._sorted_in_windows(indices, limits, key)
        ends = np.fromiter(self._cut(indices, limits, top_up=False), np.int64)
        shuffled = Permutation(len(ends), *key, "batches")[np.arange(len(ends))]
        lengths = np.diff(ends, prepend=0)[shuffled]
        new_ends = np.cumsum(lengths)
        return Packing(
            indices[np.arange(len(indices)) + np.repeat(ends[shuffled] - new_ends, lengths)], new_ends
        )

    def recut(self, packing: Packing, done: Coverage) -> Iterator[tuple[int, int]]:
        """The rest of an epoch that was packed for other limits, as spans within today's."""
        for start, stop in done.gaps(len(packing.indices)):
            ends = self._cut(packing.indices[start:stop], self.limits, top_up=False)
            yield from itertools.pairwise(itertools.chain([start], (start + end for end in ends)))

    def fullest(self, packing: Packing) -> list[int]:
        """The batch closest to its budget: one of this epoch, or one built from the largest samples."""
        batches = np.split(packing.indices, packing.ends[:-1])
        for row in self.sizes:
            descending = np.argsort(-row, kind="stable")
            batches.append(self._greedy(descending))

        def demand(batch: Indices) -> tuple[float, float]:
            shares = self.sizes[:, batch] / np.array(self.limits.budgets)[:, None]
            costs = self._running_costs(self.sizes[:, batch])[:, -1] / np.array(self.limits.budgets)
            return costs.sum(), shares.max()

        return [int(index) for index in max(batches, key=demand)]

    def _greedy(self, candidates: Indices) -> Indices:
        batch = candidates[:0]
        while len(candidates) and len(batch) != self.limits.most_samples:
            both = np.concatenate([batch, candidates])
            count = self._fitting(both, 0, self.limits, 16)
            batch, candidates = both[:count], both[count:]
            sizes, held = self.sizes[:, candidates], self.sizes[:, batch]
            padded = np.maximum(sizes, held.max(axis=1, keepdims=True)) * (count + 1)
            costs = np.where(self.padded[:, None], padded, sizes + held.cumsum(axis=1)[:, -1:])
            candidates = candidates[(costs <= np.array(self.limits.budgets)[:, None]).all(axis=0)]
        return batch

    def _sorted_in_windows(self, indices: Indices, limits: Limits, key: tuple[int, ...]) -> Indices:
        shares = self.sizes[:, indices] / np.array(limits.budgets)[:, None]
        total = float(np.cumsum(shares.max(axis=0))[-1])  # cumsum adds in a fixed order, unlike sum
        per_batch = min(len(indices) / max(total, 1.0), limits.most_samples or math.inf)
        window = math.ceil(per_batch * _BATCHES_SORTED_TOGETHER)
        noise = (random_words(len(indices), *key, "jitter") >> np.uint64(11)) / 2.0**53
        weight = shares[self.padded].max(axis=0) * (1 + _SORT_JITTER * noise)
        parts = []
        for number, start in enumerate(range(0, len(indices), window)):
            # Up and down in turn, so that a batch across two windows still holds similar sizes.
            part = weight[start : start + window] * (1 if number % 2 else -1)
            parts.append(start + np.argsort(part, kind="stable"))
        return indices[np.concatenate(parts)]

    def _cut(self, indices: Indices, limits: Limits, top_up: bool) -> Iterator[int]:
        """Where each batch ends."""
        start, count = 0, 8
        while start < len(indices):
            count = self._fitting(indices, start, limits, 2 * count)
            if top_up:
                count = self._top_up(indices, start, start + count, limits) - start
            start += count
            yield start

    def _fitting(self, indices: Indices, start: int, limits: Limits, guess: int) -> int:
        """How many samples from `start` on fit into one batch."""
        most = min(len(indices) - start, limits.most_samples or len(indices))
        while True:
            guess = min(guess, most)
            costs = self._running_costs(self.sizes[:, indices[start : start + guess]])
            count = min(
                int(row.searchsorted(budget, "right"))
                for row, budget in zip(costs, limits.budgets, strict=True)
            )
            if count < guess or guess == most:
                return max(count, 1)
            guess *= 4

    def _running_costs(self, sizes: Any) -> Any:
        costs = sizes.cumsum(axis=1)
        for row in self.padded.nonzero()[0]:
            costs[row] = np.maximum.accumulate(sizes[row]) * np.arange(1, sizes.shape[1] + 1)
        return costs

    def _top_up(self, indices: Indices, start: int, stop: int, limits: Limits) -> int:
        """Swap the best-fitting samples from a little further on into the batch."""
        budgets = np.array(limits.budgets)[:, None]
        held = self.sizes[:, indices[start:stop]].cumsum(axis=1)[:, -1:]
        while (
            stop < len(indices)
            and stop - start != limits.most_samples
            and (held / budgets).max() < _FULL_ENOUGH
        ):
            totals = held + self.sizes[:, indices[stop : stop + _LOOK_AHEAD]]
            fill = np.where((totals <= budgets).all(axis=0), (totals / budgets).max(axis=0), -1)
            best = int(fill.argmax())
            if fill[best] < 0:
                break
            indices[stop], indices[stop + best] = indices[stop + best], indices[stop]
            held, stop = totals[:, best : best + 1], stop + 1
        return stop


@dataclass(frozen=True, slots=True)
class Packing:
    """An epoch's indices by position, and the position at which each batch ends. The same for any world."""

    indices: Indices
    ends: Indices

    def split_to(self, count: int) -> Packing:
        """The same positions in `count` batches, as far as halving the longest ones gets there."""
        ends = self.ends
        while len(ends) < min(count, len(self.indices)):
            lengths = np.diff(ends, prepend=0)
            longest = np.argsort(-lengths, kind="stable")[: count - len(ends)]
            ends = np.union1d(ends, ends[longest] - lengths[longest] // 2)
        return Packing(self.indices, ends)

    def remaining(self, done: Coverage) -> Iterator[tuple[int, int]]:
        """The batches that are left, as spans of positions."""
        for start, stop in done.gaps(len(self.indices)):
            inner = self.ends[self.ends.searchsorted(start, "right") : self.ends.searchsorted(stop)]
            yield from itertools.pairwise(itertools.chain([start], map(int, inner), [stop]))

    def steps(self, batches: Iterator[tuple[int, int]], shard: Shard) -> Iterator[Step]:
        """This rank's steps through these batches."""
        while covers := tuple(itertools.islice(batches, shard.world_size)):
            if len(covers) < shard.world_size and shard.drop_last:
                return
            shares = _split(covers, shard.world_size)
            if shard.rank < len(shares):
                start, stop = shares[shard.rank]
                yield Step(range(start, stop), self.indices[start:stop].tolist(), covers)
            elif shard.pad:
                position = len(self.indices) + shard.rank - len(shares)
                yield Step([position], [int(self.indices[position % len(self.indices)])], covers, 1)

    def count_steps(self, shard: Shard) -> int:
        full, rest = divmod(len(self.ends), shard.world_size)
        if not rest or shard.drop_last:
            return full
        samples_in_last = len(self.indices) - (int(self.ends[-rest - 1]) if full else 0)
        return full + (shard.pad or shard.rank < samples_in_last)


def _split(batches: tuple[tuple[int, int], ...], count: int) -> list[tuple[int, int]]:
    """Halve the longest batches until there is one for each rank, so that little needs to be repeated."""
    parts = list(batches)
    while len(parts) < count:
        longest = max(range(len(parts)), key=lambda number: parts[number][1] - parts[number][0])
        start, stop = parts[longest]
        if stop - start < 2:
            break
        parts[longest : longest + 1] = [(start, (start + stop) // 2), ((start + stop) // 2, stop)]
    return parts


def _checked_sizes(name: str, sizes: Any) -> npt.NDArray[np.float64]:
    column = np.asarray(sizes if hasattr(sizes, "__array__") else list(sizes), dtype=np.float64)
    if column.ndim != 1:
        raise ValueError(f"`sizes` must hold one number per sample, but {name!r} has shape {column.shape}")
    bad = np.flatnonzero(~(np.isfinite(column) & (column >= 0)))
    if bad.size:
        raise ValueError(
            f"sample {bad[0]} has {name} {column[bad[0]]}; sizes must be finite and not negative"
        )
    return column
