"""One rank's samples under `shuffle="blocks"`. It is a stored format: no change may alter a single result.

The rank's blocks lie end to end, and a window moves along them. The clock is the window's far edge, in
*ticks*. A block is *open* while the window covers all of it, so the open blocks never take more than the
window. Each block gives its samples in a shuffled order, one in each equal *gap* of the time that it is open,
at a random tick of that gap. The rank's order is its samples by tick. So any part of it can be computed
without those before, and what a block has given is always the start of its own order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwell.base.scope import derive_seed
from batchwell.order.block_layout import BlockLayout, Numbers
from batchwell.order.permutation import hashed, shuffled_within

_TICK_BITS = 60
_SAMPLES_AT_ONCE = 16384  # to spread NumPy's cost per call
_SAMPLES_FOR_A_LOOK = 1024


def spare_of(window: int) -> int:
    """The bytes of a window that are left to the blocks of batches that are still being read."""
    return window // 8


class Pieces(NamedTuple):
    """Blocks or parts of them. Each is `count` *turns* of its block's own order, from `first` on."""

    blocks: Numbers
    firsts: Numbers
    counts: Numbers

    @staticmethod
    def joined(parts: list[Pieces]) -> Pieces:
        return Pieces(*map(np.concatenate, zip(*parts, strict=True)))

    def shares(self, lengths: Sequence[int]) -> Iterator[Pieces]:
        """Consecutive runs of so many samples. A piece that lies across the end of one is split."""
        ends, start = np.cumsum(self.counts), 0
        for length in lengths:
            stop = start + length
            within = slice(np.searchsorted(ends, start, "right"), np.searchsorted(ends, stop) + 1)
            counts, own_ends = self.counts[within], ends[within]
            before = np.maximum(start - (own_ends - counts), 0)
            beyond = np.maximum(own_ends - stop, 0)
            yield Pieces(self.blocks[within], self.firsts[within], counts - beyond).without(before)
            start = stop

    def without(self, given: Numbers) -> Pieces:
        """Less so many samples from the start of each."""
        left = self.counts > given
        return Pieces(self.blocks[left], (self.firsts + given)[left], (self.counts - given)[left])


class _Span(NamedTuple):
    """A stretch of ticks, and how many samples come before its start and before its stop."""

    start: int
    stop: int
    before: int
    after: int


class MovingWindow:
    """Mixes `pieces`. `key` is the seed and the epoch."""

    def __init__(self, layout: BlockLayout, pieces: Pieces, key: tuple[int, ...]) -> None:
        self._layout, self._pieces = layout, pieces
        self._salt = np.uint64(derive_seed("blocks", *key, "window") >> 64)
        self._before = np.concatenate([[0], np.cumsum(pieces.counts)])
        self.length = int(self._before[-1])

        sizes = layout.sizes[pieces.blocks]
        ends, total = np.cumsum(sizes), int(sizes.sum())
        starts, reach = ends - sizes, min(layout.window - spare_of(layout.window), total)
        # The window rests at either end for as long as it takes to move by its own length. So the first
        # and the last batches are mixed as well as the others.
        opens = np.where(ends <= reach, 0, ends)
        closes = np.where(starts >= total - reach, total, starts) + reach
        ticks_per_byte = 1 << (_TICK_BITS - (total + reach).bit_length())
        self._opens = opens * ticks_per_byte
        self._gaps = np.maximum((closes - opens) * ticks_per_byte // pieces.counts, 1)
        self._all_closed = np.maximum.accumulate(self._opens + self._gaps * pieces.counts)
        """For each piece, when it and all before it have closed."""
        self._usually_open = len(sizes) * reach // max(total, 1)

    def indices(self, skip: int) -> Iterator[list[int]]:
        """The dataset's indices after the first `skip`, many at a time."""
        for span in self._spans(skip, _SAMPLES_AT_ONCE):
            pieces, turns, _ = self._samples_in(span)
            passed = max(skip - span.before, 0)
            yield self._indices_of(self._pieces.blocks[pieces[passed:]], turns[passed:]).tolist()

    def left_after(self, count: int) -> Pieces:
        """What has yet to come once `count` samples have been given."""
        given = self._pieces.counts.copy()
        for span in self._spans(count, _SAMPLES_FOR_A_LOOK):
            given = self._given(slice(None), span.start)
            pieces, _, _ = self._samples_in(span)
            given += np.bincount(pieces[: count - span.before], minlength=len(given))
            break
        return self._pieces.without(given)

    def neighbours(self, number: int) -> Sequence[int]:
        """The indices in the blocks that are open when sample `number` is given."""
        span = next(self._spans(number, _SAMPLES_FOR_A_LOOK))
        tick = int(self._samples_in(span)[2][number - span.before])
        open_now = self._open_between(tick, tick + 1)
        blocks = self._pieces.blocks[open_now]
        if len(blocks) == 1:  # all of a block may be bad, so there has to be another
            blocks = self._pieces.blocks[max(open_now.start - 1, 0) : open_now.stop + 1]
        if len(blocks) == 1:
            return range(self._layout.length)
        return _Members(self._layout, blocks)

    def _spans(self, skip: int, size: int) -> Iterator[_Span]:
        """Halves the clock until a span has about `size` samples. The cuts do not bear on the order."""
        size = max(size, self._usually_open)  # each span costs a look at all the open pieces
        pending = [_Span(0, int(self._all_closed.max(initial=0)), 0, self.length)]
        while pending:
            span = pending.pop()
            if span.after <= max(skip, span.before):
                continue
            if span.after - span.before <= size or span.stop - span.start == 1:
                yield span
                continue
            middle = (span.start + span.stop) // 2
            open_then = self._open_between(middle, middle)
            count = int(self._before[open_then.start] + self._given(open_then, middle).sum())
            pending.append(_Span(middle, span.stop, count, span.after))
            pending.append(_Span(span.start, middle, span.before, count))

    def _open_between(self, start: int, stop: int) -> slice:
        """The pieces before it have closed by `start`, and those after it open at `stop` or later."""
        return slice(int(self._all_closed.searchsorted(start, "right")), int(self._opens.searchsorted(stop)))

    def _given(self, pieces: slice, tick: int) -> Numbers:
        """How many samples each of these pieces gives before `tick`."""
        counts = self._pieces.counts[pieces]
        whole_gaps = np.clip((tick - self._opens[pieces]) // self._gaps[pieces], 0, counts)
        given: Numbers = np.minimum(whole_gaps + (self._ticks(pieces, whole_gaps) < tick), counts)
        return given

    def _ticks(self, pieces: slice | Numbers, numbers: Numbers) -> Numbers:
        """When each piece gives its sample of that number."""
        gaps = self._gaps[pieces]
        keys = hashed(self._pieces.blocks[pieces], self._salt)
        chance = (hashed(self._pieces.firsts[pieces] + numbers, keys) >> np.uint64(1)).view(np.int64)
        ticks: Numbers = self._opens[pieces] + numbers * gaps + chance % gaps
        return ticks

    def _samples_in(self, span: _Span) -> tuple[Numbers, Numbers, Numbers]:
        """The piece, the turn and the tick of each, in the order in which they are given."""
        open_then = self._open_between(span.start, span.stop)
        given = self._given(open_then, span.start)
        counts = self._given(open_then, span.stop) - given
        pieces = np.repeat(np.arange(open_then.start, open_then.stop), counts)
        numbers = np.arange(len(pieces)) + np.repeat(given - (np.cumsum(counts) - counts), counts)
        ticks = self._ticks(pieces, numbers)
        by_tick = np.argsort(ticks, kind="stable")
        return pieces[by_tick], (self._pieces.firsts[pieces] + numbers)[by_tick], ticks[by_tick]

    def _indices_of(self, blocks: Numbers, turns: Numbers) -> Numbers:
        layout = self._layout
        within = shuffled_within(turns, layout.counts[blocks], hashed(blocks, ~self._salt))
        return layout.indices_at(layout.starts[blocks] + within)


class _Members(Sequence[int]):
    """The indices in some blocks, without a list of them."""

    def __init__(self, layout: BlockLayout, blocks: Numbers) -> None:
        self._layout, self._blocks = layout, blocks

    def __len__(self) -> int:
        return len(self._blocks) * int(self._layout.counts[self._blocks].max())

    def __getitem__(self, number: Any) -> Any:
        """The blocks take turns, so that the next candidate is from another. Short ones start again."""
        turn, which = divmod(range(len(self))[number], len(self._blocks))
        block = self._blocks[which]
        return int(self._layout.indices_at(self._layout.starts[block] + turn % self._layout.counts[block]))
