"""What several training frameworks need of a loader."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch.utils import data

from batchwell.base.errors import warn
from batchwell.loader import samplers
from batchwell.loader.dataloader import DataLoader, is_batchwell_loader
from batchwell.loader.mix import Mix
from batchwell.order.block_order import BlockOrder
from batchwell.order.budgeted import BudgetedOrder
from batchwell.order.order import Order
from batchwell.order.permuted import PermutedOrder
from batchwell.progress import state


def is_resumable(candidate: object) -> bool:
    """Whether it is a loader or a mix of ours."""
    return is_batchwell_loader(candidate) or isinstance(candidate, Mix)


def make_epochs_equal(loader: DataLoader[Any]) -> None:
    """For a framework that takes one epoch's length for that of all."""
    order = loader._own_order
    if not isinstance(order, BudgetedOrder) or loader._options.equal_epochs is not None:
        return
    order.make_epochs_equal()
    told_before, length = loader._watch.first_length, len(loader)
    if told_before not in (0, length) and loader._progress.now.passes == 0:
        warn(
            f"len(loader) was {told_before}, but under this trainer every epoch has {length} "
            "batches. If a schedule was built on the first figure, pass equal_epochs=True."
        )
    loader._watch.first_length = length


def in_place_of_injected(loader: DataLoader[Any], injected: Any, **dealing: Any) -> Any:
    """The loader's own order, sharded as the sampler that a framework is about to put into it would be.

    Without a seed that sampler stays, and is used as torch would use it. So it does in a user's batch
    sampler. `dealing` are further changes to the order's `Dealing`.
    """
    order = loader._current_order()
    if order is None or order.seed is None:
        return injected
    if injected is loader.sampler:  # the framework adds no sharding
        if order is not loader._own_order:
            return injected
    elif order.gives_batches or not isinstance(injected, data.DistributedSampler):
        return injected
    else:
        dealing["shard_option"] = (injected.rank, injected.num_replicas)
        if injected.dataset is loader.dataset:  # it stands for all samples, and does not wrap a sampler
            order = _of_all_samples(order, injected.shuffle)
    return samplers.sampler_for(replace(order, dealing=replace(order.dealing, **dealing)), loader._epochs)


def state_for_all_ranks(own: dict[str, Any]) -> dict[str, Any]:
    """Where each rank has a state of its own, one that holds them all. Every rank must call this."""
    if not state.has_rank_parts(own):
        return own
    states: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(states, own)
    return state.joined(states)


def _of_all_samples(order: Order, shuffle: bool) -> Order:
    if isinstance(order, BlockOrder):
        return order
    if isinstance(order, BudgetedOrder):
        return replace(order, sampler=None, shuffle=shuffle)
    return PermutedOrder(order.dataset, order.dealing, order.seed, shuffle)
