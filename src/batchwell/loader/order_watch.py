"""Noticing uses of a loader that would silently lose samples, or set ranks apart."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any

from batchwell.base.errors import warn
from batchwell.libraries import torch_private
from batchwell.order import stream_epoch
from batchwell.order.budgeted import BudgetedOrder
from batchwell.order.order import Order
from batchwell.order.ranks import group_ranks
from batchwell.progress.progress import Moment

_sharded_loaders: Counter[tuple[str, str]] = Counter()


class OrderWatch:
    """Looks at a loader's own order before each pass."""

    def __init__(self, order: Order) -> None:
        self.first_length = 0
        """The first answer that `len(loader)` gave."""
        self._order = order
        self._number = self._count("made") if order.dealing.shard_option else None

    def before_pass(self, now: Moment, is_in_use: bool) -> None:
        """`is_in_use` is False where a subclass has wrapped the order in a batch sampler of its own."""
        order, shard = self._order, self._order.dealing.shard
        if shard.world_size > 1 and self._number is not None:
            self._check_that_ranks_agree()
        left_at = now.unfinished
        if left_at is None or not is_in_use or order.is_complete(left_at.epoch, left_at.position):
            return
        if isinstance(order, BudgetedOrder) and left_at.step == self.first_length:
            warn(
                f"Epoch {left_at.epoch} was stopped after {left_at.step} batches, the first epoch's length, "
                "but had more. With batch_budget the length varies: ask len(loader) for each epoch, or pass "
                "equal_epochs=True."
            )
        depends_on_epoch = order.shuffle or order.sampler is not None
        if shard.world_size > 1 and depends_on_epoch and not now.is_epoch_chosen:
            warn(
                f"The last pass stopped early, so this one is epoch {now.next_epoch}. If only "
                "some ranks looked at a batch, they now shuffle differently from the others. Call "
                "loader.set_epoch(epoch) before each pass."
            )

    def _check_that_ranks_agree(self) -> None:
        """The first rank to get here leaves its facts in the group's store. Nobody waits for anybody."""
        # With both counts in its name, a loader that only some ranks have or use is not taken for another.
        name = f"{type(self._order.dataset).__name__}/{self._number}/{self._count('begun')}"
        self._number = None  # once only: the dataset may grow later, on all ranks alike
        shard = self._order.dealing.shard
        if (shard.rank, shard.world_size) != group_ranks():
            return
        facts = ", ".join(f"{what} {value}" for what, value in self._order.identity().items())
        key = f"batchwell/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
        first = torch_private.process_group_store().compare_set(key, "", f"{shard.rank}|{facts}").decode()
        other, _, their_facts = first.partition("|")
        if their_facts != facts:
            raise ValueError(
                f"The ranks disagree on a sharded loader: rank {other} has {their_facts}, but rank "
                f"{shard.rank} has {facts}. Give all ranks the same dataset and the same seed; do not add "
                "the rank to it."
            )

    def _count(self, event: str) -> int:
        key = type(self._order.dataset).__name__, event
        _sharded_loaders[key] += 1
        return _sharded_loaders[key]


def warn_of_peek_at_stream(stream: Any, now: Moment) -> None:
    """Ranks leave streams early as a rule, so only a pass of a single batch counts as a look."""
    was_peek = now.unfinished is not None and now.unfinished.step == 1 and not now.is_epoch_chosen
    if was_peek and group_ranks()[1] > 1 and stream_epoch.is_ours_to_set(stream):
        warn(
            f"The last pass stopped after one batch, so the stream is now given epoch {now.next_epoch}. If "
            "only some ranks looked at a batch, they now shuffle differently from the others. Call "
            "loader.set_epoch(epoch) before each pass."
        )
