"""The order of `shuffle="blocks"`: stored blocks are shuffled and dealt out, and each rank mixes a window."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchwell.base.errors import warn
from batchwell.base.scope import derive_seed
from batchwell.order.block_layout import BlockLayout
from batchwell.order.coverage import Coverage
from batchwell.order.leg import Leg, check_legs, legs_from
from batchwell.order.moving_window import MovingWindow, Pieces, spare_of
from batchwell.order.order import Walk
from batchwell.order.permutation import Permutation
from batchwell.order.permuted import PermutedOrder
from batchwell.order.position import Position
from batchwell.order.shard import Shard, Step

_FEWEST_BLOCKS_OF_A_RANK = 8


@dataclass(eq=False)
class BlockOrder(PermutedOrder):
    """Ranks take the same positions as under a full shuffle, so steps, padding and the tail are the same.

    Only the samples at those positions differ: a rank fills its own from its window, in turn.
    """

    window: int | None = field(kw_only=True)
    """In bytes, as the user gave it."""
    known_layout: BlockLayout | None = field(default=None, kw_only=True, repr=False)

    @property
    def layout(self) -> BlockLayout:
        """Found once, and again if the dataset's length changes."""
        if self.known_layout is None or self.known_layout.length != len(self.dataset):
            self.known_layout = layout = BlockLayout(self.dataset, self.window)
            if layout.largest > layout.window:
                warn(
                    f"shuffle_window is {layout.window:,} bytes, but a block has {layout.largest:,}. Such a "
                    "block is read by itself, and its samples are not mixed with any others."
                )
        return self.known_layout

    @property
    def needs_order_kept(self) -> bool:
        """A block's samples that are done must be its first, or they could not be dealt to other ranks."""
        return True

    @property
    def most_steps_ahead(self) -> int:
        """Workers that drift further apart than the window's spare room would drop each other's blocks."""
        layout = self.layout
        total = int(layout.sizes.sum())
        if total <= layout.window or len(layout.counts) == layout.length:  # or no samples share a block
            return super().most_steps_ahead
        return spare_of(layout.window) * layout.length // total // (self.dealing.batch_size or 1)

    @property
    def samples_read_together(self) -> int:
        """Those of a usual block, if the cache has room for the window."""
        from batchwell.storage.block_cache import cache_size  # `import batchwell` is timed

        layout = self.layout
        if not layout.length or min(layout.window, int(layout.sizes.sum())) > cache_size():
            return 1
        return layout.length // len(layout.counts)

    def walk(self, epoch: int, position: Position, snapshot_every: int = 1) -> Walk | None:
        if self.is_complete(epoch, position):
            return None
        shard = self.dealing.shard
        self._warn_of_few_blocks(shard.world_size)
        legs = legs_from(position.legs, position.done.count, shard)
        share = _Share(self.layout, (self.seed or 0, epoch), legs, shard)
        steps = share.steps(position.done, self.dealing.batch_size or 1)
        return Walk(position._replace(has_begun=True, legs=legs), steps, share.neighbours)

    def check(self, position: Position) -> None:
        done = position.done
        if done and not (done.is_prefix and done.count <= len(self.dataset)):
            raise ValueError(f"the state is damaged (the positions {done.spans} are not an epoch's first)")
        check_legs(position.legs, done.count)

    def identity(self) -> dict[str, Any]:
        layout = self.layout
        return {**super().identity(), "shuffle_window": layout.window, "blocks": f"{layout.checksum:08x}"}

    def _warn_of_few_blocks(self, ranks: int) -> None:
        """One rank by itself mixes all blocks, however few they are."""
        blocks = len(self.layout.counts)
        if ranks > 1 and blocks < min(_FEWEST_BLOCKS_OF_A_RANK * ranks, self.layout.length):
            warn(
                f"The data has only {blocks:,} blocks for {ranks} ranks, so each rank's batches come from "
                'very few. Use shuffle=True in place of "blocks", or store the data in smaller blocks.'
            )

    def _kind(self) -> str:
        return "shuffled in blocks"


class _Share:
    """One rank's part of the epoch's last leg."""

    def __init__(
        self, layout: BlockLayout, key: tuple[int, int], legs: tuple[Leg, ...], shard: Shard
    ) -> None:
        self._layout, self._key, self._leg, self._shard = layout, key, legs[-1], shard
        numbers = np.arange(len(layout.counts))
        blocks = Permutation(len(numbers), *key, "blocks")[numbers]
        pieces = Pieces(blocks, np.zeros_like(blocks), layout.counts[blocks])
        for leg, following in itertools.pairwise(legs):
            pieces = self._left_by(leg, pieces, following.start)
        own = next(itertools.islice(self._dealt(self._leg, pieces), shard.rank, None))
        self._window = MovingWindow(layout, own, key)

    def steps(self, done: Coverage, batch_size: int) -> Iterator[Step]:
        """This rank's batches, after those positions."""
        length, shard = self._layout.length, self._shard
        global_size = batch_size * shard.world_size
        groups = done.remaining_in_groups(length, global_size)
        if shard.drop_last:
            groups = itertools.islice(groups, (length - done.count) // global_size)
        upcoming = itertools.chain.from_iterable(
            self._window.indices(self._leg.share(shard.rank, done.count))
        )
        for group in groups:
            positions, padding = shard.share(group)
            indices = list(itertools.islice(upcoming, len(positions) - padding))
            if padding:
                indices += self._padding(positions[-padding:])
            if positions:
                yield Step(positions, indices, group, padding)

    def neighbours(self, position: int, index: Any = None) -> Sequence[int]:
        """The indices whose blocks this rank has in hand at one of its positions."""
        if not self._window.length:
            return range(self._layout.length)
        number = self._leg.share(self._shard.rank, position)
        return self._window.neighbours(min(number, self._window.length - 1))

    def _padding(self, positions: Sequence[int]) -> list[int]:
        at_hand = self.neighbours(positions[0])
        return [at_hand[derive_seed(*self._key, "padding", each) % len(at_hand)] for each in positions]

    def _dealt(self, leg: Leg, pieces: Pieces) -> Iterator[Pieces]:
        """Each rank gets as many samples as it has positions, so uneven blocks do not make uneven ranks."""
        return pieces.shares([leg.share(rank, self._layout.length) for rank in range(leg.world_size)])

    def _left_by(self, leg: Leg, pieces: Pieces, stop: int) -> Pieces:
        """What the ranks of an earlier leg had not given when it ended."""
        windows = (MovingWindow(self._layout, own, self._key) for own in self._dealt(leg, pieces))
        return Pieces.joined([each.left_after(leg.share(rank, stop)) for rank, each in enumerate(windows)])
