"""Which order a loader's samplers and options amount to."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch.utils import data

from batchwell.base.errors import warn
from batchwell.loader.frameworks import is_being_rebuilt
from batchwell.loader.ordering import Order
from batchwell.loader.sampler_draws import sampler_chain
from batchwell.loader.samplers import OrderBatches, OrderSampler
from batchwell.order.budget import Budget
from batchwell.workers.failures.messages import describe_sample


def order_of_samplers(loader: Any, seed: int | None) -> Order:
    """What torch would make of the loader's attributes."""
    batches = loader.batch_sampler
    if batches is None:
        return Order(loader.dataset, None, sampler=loader.sampler, seed=seed)
    if type(batches) is data.BatchSampler:
        return Order(
            loader.dataset, batches.batch_size, batches.drop_last, sampler=batches.sampler, seed=seed
        )
    return Order(loader.dataset, None, batch_sampler=batches, seed=seed)


def current_order(loader: Any, own: Order | None, seed: int | None) -> Order | None:
    """From the attributes as they are now, since subclasses swap the batch sampler after `__init__`."""
    if isinstance(loader.dataset, data.IterableDataset):
        return None
    batches = loader.batch_sampler
    is_stock = type(batches) in (data.BatchSampler, OrderBatches)
    if own is not None and (batches is None or (is_stock and getattr(batches.sampler, "order", None) is own)):
        if own.batch_sampler is None and batches is not None:
            own.batch_size = batches.batch_size
        return own
    order = order_of_samplers(loader, seed)
    if own is not None and not any(isinstance(each, OrderSampler) for each in sampler_chain(batches)):
        order.shard_option, order.tail = own.shard_option, own.tail
    return order


def own_order(loader: Any, options: dict[str, Any], seed: int) -> Order | None:
    """The order that replaces the loader's samplers, or None where they stay as they are."""
    order, batches = order_of_samplers(loader, seed), loader.batch_sampler
    if type(batches) is OrderBatches:
        order = Order(
            loader.dataset, batches.batch_size, batches.drop_last, sampler=batches.sampler, seed=seed
        )
    order.shard_option, order.tail = options["shard"], options["tail"]
    if is_being_rebuilt() and order.sampler is not None and order.distributed_sampler is order.sampler:
        order = _absorb_sharding(order)
    elif is_being_rebuilt() and order.batch_sampler is not None and _is_settled(order):
        return None
    order = _simplified(order)
    if order.shard_option and order.distributed_sampler is not None:
        raise ValueError("sharding on top of a DistributedSampler would shard twice: remove the sampler")
    if options["sizes"] is not None:
        order.budget = _budget(order, options)
    return order if order.source is None or order.shard_option or order.budget is not None else None


def _is_settled(order: Order) -> bool:
    """Lightning has rebuilt the batch sampler round a sharded sampler, or wrapped it for prediction."""
    inner = getattr(order.batch_sampler, "sampler", None)
    return order.distributed_sampler is not None or isinstance(inner, OrderSampler)


def _absorb_sharding(order: Order) -> Order:
    injected = order.sampler
    if isinstance(injected, OrderSampler):
        return order
    wrapped = getattr(injected.dataset, "_sampler", None)  # Lightning's wrapper round a custom sampler
    shuffle = injected.shuffle and wrapped is None
    return replace(
        order, sampler=wrapped, shuffle=shuffle, shard_option=(injected.rank, injected.num_replicas)
    )


def _simplified(order: Order) -> Order:
    """Samplers that only stand for "all of it, shuffled or not" give way to our order."""
    sampler: Any = order.sampler
    if getattr(sampler, "data_source", None) is not order.dataset:
        return order
    if isinstance(sampler, OrderSampler):  # another loader's, copied along with its options
        theirs = sampler.order
        size = order.batch_size if theirs.batch_sampler is None else None
        sources = {"sampler": theirs.sampler, "batch_sampler": theirs.batch_sampler, "batch_size": size}
        return replace(
            order, shuffle=theirs.shuffle, shard_option=order.shard_option or theirs.shard_option, **sources
        )
    if type(sampler) is data.SequentialSampler:
        return replace(order, sampler=None)
    if type(sampler) is data.RandomSampler and not sampler.replacement:
        return (
            replace(order, sampler=None, shuffle=True)
            if sampler.num_samples == len(sampler.data_source)
            else order
        )
    return order


def _budget(order: Order, options: dict[str, Any]) -> Budget:
    if order.batch_size is None:
        raise ValueError(
            "batch_budget makes the batches, so it cannot go with batch_sampler or batch_size=None"
        )
    if order.distributed_sampler is not None:
        warn(
            "With batch_budget and a DistributedSampler, ranks get different numbers of batches, which hangs "
            "distributed training. Use shard=True in place of the sampler."
        )
    limit = options["batch_budget"]
    cap = order.batch_size if order.batch_size > 1 else None
    budget = Budget(options["sizes"], limit, options["budget_measure"], cap)
    if budget.sizes.shape[1] != len(order.dataset):
        raise ValueError(f"there are {budget.sizes.shape[1]:,} sizes for {len(order.dataset):,} samples")
    if len(oversized := budget.oversized()):
        index = int(oversized[0])
        held = (
            f"{name} {size:.15g}" for name, size in zip(budget.names, budget.sizes[:, index], strict=True)
        )
        raise ValueError(
            f"{describe_sample(order.dataset, index)} is over batch_budget={limit} by itself: it has "
            f"{', '.join(held)}. Samples over the budget: {len(oversized):,}."
        )
    return budget
