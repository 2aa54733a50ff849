"""The blocks of a whole dataset, found through its wrappers. The rules here are part of a stored format."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from torch.utils.data import ConcatDataset, Subset

from batchwell.base.blocks import LONE_SAMPLE_BYTES, Blocks
from batchwell.base.wrappers import Indexed

Numbers = npt.NDArray[np.int64]

_USUAL_WINDOW = 1 << 30
_LARGEST_BLOCKS_IN_WINDOW = 8  # the default window holds at least so many
_JOINED_BLOCKS_IN_WINDOW = 256  # small blocks are joined only as far as the window still holds so many
_JOINED_BLOCKS_IN_DATA = 1024  # and as far as the data still has so many, to be dealt to ranks
_MOST_BLOCKS = 1 << 20  # past this, blocks are joined in any case, so that an epoch starts quickly
_MOST_BYTES = 1 << 56
_UNSTATED_BLOCK, _UNSTATED_SAMPLE_BYTES = 64, 16 << 10  # for a dataset that says nothing of its blocks


@dataclass(frozen=True, slots=True, eq=False)
class Runs:
    """Samples are counted in the order in which they are stored. A block is a run of such *places*."""

    counts: Numbers
    """The samples of each block; never 0."""
    sizes: Numbers
    """The bytes of each block."""
    indices: Numbers | None = None
    """The index of the sample at each place. None where the two are equal."""

    @property
    def length(self) -> int:
        return int(self.counts.sum())


class BlockLayout:
    """A dataset's blocks, and the window in bytes. `window=None` chooses one from the blocks."""

    def __init__(self, dataset: Any, window: int | None) -> None:
        leaves = leaves_of(dataset)
        parts = {id(leaf): _Parts.of(leaf) for leaf in leaves}
        total = int(sum(parts[id(leaf)].bytes for leaf in leaves))
        if total > _MOST_BYTES:
            raise ValueError(f'shuffle="blocks" takes up to {_MOST_BYTES:,} bytes of data, not {total:,}')
        useful = (window or _USUAL_WINDOW) // _JOINED_BLOCKS_IN_WINDOW
        least = max(min(LONE_SAMPLE_BYTES, useful, total // _JOINED_BLOCKS_IN_DATA), total // _MOST_BLOCKS, 1)
        runs = _runs_of(dataset, {key: each.cut(least) for key, each in parts.items()})

        self.counts, self.sizes, self._indices = runs.counts, runs.sizes, runs.indices
        self.starts = np.cumsum(runs.counts) - runs.counts
        """The first place of each block."""
        self.length = runs.length
        self.largest = int(runs.sizes.max(initial=0))
        self.window = window or max(
            _USUAL_WINDOW, _JOINED_BLOCKS_IN_WINDOW * least, _LARGEST_BLOCKS_IN_WINDOW * self.largest
        )
        self.checksum = 0
        for numbers in (runs.counts, runs.sizes, runs.indices):
            if numbers is not None:
                self.checksum = zlib.crc32(np.ascontiguousarray(numbers, "<i8").data, self.checksum)

    def indices_at(self, places: Numbers) -> Numbers:
        """The dataset's index of the sample at each place."""
        if self._indices is None:
            return places
        return self._indices[places]


def leaves_of(dataset: Any) -> list[Any]:
    """The datasets that hold the samples, within all of torch's wrappers and ours."""
    wrapped = _wrapped_by(dataset)
    if not wrapped:
        return [dataset]
    return [leaf for each in wrapped for leaf in leaves_of(each)]


def _wrapped_by(dataset: Any) -> list[Any]:
    """Subclasses count too: one that counts its samples otherwise is read more slowly, but not wrongly."""
    if _states_blocks(dataset):
        return []
    if isinstance(dataset, ConcatDataset):
        return list(getattr(dataset, "datasets", ()))
    if isinstance(dataset, Subset | Indexed) and hasattr(getattr(dataset, "dataset", None), "__len__"):
        return [dataset.dataset]
    return []


def _states_blocks(dataset: Any) -> bool:
    # Asked of the class, so that a wrapper that forwards attributes is not taken for what it wraps.
    return hasattr(type(dataset), "stored_blocks")


def _runs_of(dataset: Any, of_leaves: dict[int, Runs]) -> Runs:
    if id(dataset) in of_leaves:
        runs = of_leaves[id(dataset)]
    else:
        runs = _concatenated([_runs_of(each, of_leaves) for each in _wrapped_by(dataset)])
        if isinstance(dataset, Subset):
            runs = _chosen(runs, dataset.indices)
    if runs.length != len(dataset):
        raise ValueError(
            f"{type(dataset).__name__} has {len(dataset):,} samples, but its blocks hold {runs.length:,}. "
            'For shuffle="blocks", give it a stored_blocks() that agrees with its __len__.'
        )
    return runs


def _concatenated(parts: list[Runs]) -> Runs:
    if len(parts) == 1:
        return parts[0]
    counts = np.concatenate([part.counts for part in parts])
    sizes = np.concatenate([part.sizes for part in parts])
    if all(part.indices is None for part in parts):
        return Runs(counts, sizes)
    indices, start = np.arange(counts.sum()), 0
    for part in parts:
        if part.indices is not None:
            indices[start : start + part.length] = start + part.indices
        start += part.length
    return Runs(counts, sizes, indices)


def _chosen(runs: Runs, chosen: Any) -> Runs:
    """A block keeps its size however few of its samples are chosen, since all of it is read."""
    ends, length = np.cumsum(runs.counts), runs.length
    is_slice = isinstance(chosen, range) and chosen.step == 1 and 0 <= chosen.start <= chosen.stop <= length
    if is_slice and runs.indices is None:
        counts = np.diff(np.clip(ends, chosen.start, chosen.stop), prepend=chosen.start).astype(np.int64)
        return Runs(counts[counts > 0], runs.sizes[counts > 0])
    places = np.asarray(chosen).reshape(-1)
    if len(places) and places.dtype.kind not in "iu":
        raise TypeError(f'shuffle="blocks" needs a Subset whose indices are integers, not {places.dtype}')
    # An index that is out of range goes with some block, and fails when it is read, as under any order.
    places = places.astype(np.int64) % max(length, 1)
    if runs.indices is not None:
        place_of = np.empty_like(runs.indices)
        place_of[runs.indices] = np.arange(length)
        places = place_of[places]
    indices = np.argsort(places, kind="stable")
    counts = np.diff(np.searchsorted(places[indices], ends), prepend=0)
    return Runs(counts[counts > 0], runs.sizes[counts > 0], _unless_in_order(indices))


def _unless_in_order(indices: Numbers) -> Numbers | None:
    if (indices[1:] > indices[:-1]).all():
        return None
    return indices


@dataclass(frozen=True, slots=True, eq=False)
class _Parts:
    """One dataset's `Blocks`, checked, with a number for each part that has samples."""

    samples: Numbers
    per_block: Numbers
    sample_bytes: npt.NDArray[np.float64]
    indices: Numbers | None

    @staticmethod
    def of(dataset: Any) -> _Parts:
        if not _states_blocks(dataset):
            return _Parts._checked(Blocks(len(dataset), _UNSTATED_BLOCK, _UNSTATED_SAMPLE_BYTES))
        blocks = dataset.stored_blocks()
        try:
            return _Parts._checked(blocks)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{type(dataset).__name__}.stored_blocks(): {error}") from None

    @staticmethod
    def _checked(blocks: Blocks) -> _Parts:
        if not isinstance(blocks, Blocks):
            raise TypeError(f"it must return batchwell.Blocks, not {type(blocks).__name__}")
        samples, per_block, sample_bytes = np.broadcast_arrays(
            np.asarray(blocks.samples, np.int64).reshape(-1),
            np.asarray(blocks.per_block, np.int64).reshape(-1),
            np.asarray(blocks.sample_bytes, np.float64).reshape(-1),
        )
        if not samples.all():
            samples, per_block, sample_bytes = (
                each[samples != 0] for each in (samples, per_block, sample_bytes)
            )
        if not ((samples > 0) & (per_block > 0) & (sample_bytes >= 0) & np.isfinite(sample_bytes)).all():
            raise ValueError("per_block must be at least 1, and samples and sample_bytes at least 0")
        indices = None
        if blocks.offsets is not None:
            indices = np.argsort(np.asarray(blocks.offsets).reshape(-1), kind="stable")
            if len(indices) != samples.sum():
                raise ValueError(f"there are {len(indices):,} offsets for {samples.sum():,} samples")
            indices = _unless_in_order(indices)
        return _Parts(samples, per_block, np.maximum(sample_bytes, 1), indices)

    @property
    def bytes(self) -> int:
        # Summed as integers: a sum of floats may differ from one NumPy to the next.
        sizes = np.ceil(self.samples * self.sample_bytes)
        if sizes.sum() > 2 * _MOST_BYTES:
            return int(sizes.sum())
        return int(sizes.astype(np.int64).sum())

    def cut(self, least: int) -> Runs:
        """Its blocks, with neighbours joined until they have about `least` bytes."""
        if not len(self.samples):
            return Runs(self.samples, self.samples)
        joined = np.ceil(least / (self.per_block * self.sample_bytes)).astype(np.int64)
        per_block = np.minimum(joined * self.per_block, self.samples)
        blocks = -(-self.samples // per_block)
        counts = np.repeat(per_block, blocks)
        counts[np.cumsum(blocks) - 1] = self.samples - (blocks - 1) * per_block
        sizes = np.ceil(counts * np.repeat(self.sample_bytes, blocks)).astype(np.int64)
        # What is still small is a whole part, or the end of one. It joins those that start near it.
        starts = (np.cumsum(sizes) - sizes) // least
        is_large = sizes >= least
        firsts = np.flatnonzero((np.diff(starts, prepend=-1) > 0) | is_large)
        return Runs(np.add.reduceat(counts, firsts), np.add.reduceat(sizes, firsts), self.indices)
