"""Which kind of order a loader's samplers and options amount to."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch.utils import data

from batchwell.base.errors import warn
from batchwell.base.source import Source
from batchwell.loader.options import Options
from batchwell.loader.samplers import OrderBatches, OrderSampler
from batchwell.memory.sizes import parse_size
from batchwell.order import sampler_chain
from batchwell.order.block_layout import leaves_of
from batchwell.order.block_order import BlockOrder
from batchwell.order.budget import Budget
from batchwell.order.budgeted import BudgetedOrder
from batchwell.order.order import Dealing, Order
from batchwell.order.permuted import PermutedOrder
from batchwell.order.repeats import check_repeats
from batchwell.order.sampled import SampledOrder
from batchwell.workers.failures.messages import describe_sample

_MOST_LISTED = 100_000_000
_STOCK_BATCH_SAMPLERS = (data.BatchSampler, OrderBatches)
_SHUFFLING_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def with_shuffle(options: Options, shuffle: Any, sampler: Any, batch_sampler: Any) -> Options:
    """Frameworks rebuild a loader from its sampler, with `shuffle=False`. So the sampler has a say too."""
    if isinstance(shuffle, str) and shuffle.lower().startswith("block"):
        if shuffle != "blocks":
            raise ValueError(f'shuffle must be True, False or "blocks", not {shuffle!r}')
        return replace(options, shuffles_blocks=True)
    ours = _ours_within(sampler if batch_sampler is None else batch_sampler)
    if ours is None:
        return options
    order = ours.order
    if isinstance(order, BlockOrder):
        options = replace(
            options, shuffles_blocks=True, shuffle_window=options.shuffle_window or order.window
        )
    elif order.dealing.repeats > 1 and options.repeats == 1:
        options = replace(options, repeats=order.dealing.repeats)
    else:
        return options
    if options.seed is None and order.seed:
        return replace(options, seed=order.seed)
    return options


def shuffle_alike(first: Options, second: Options) -> bool:
    """Whether a position within an epoch means the same under both."""
    has_same_window = parse_size(first.shuffle_window) == parse_size(second.shuffle_window)
    has_same_seed = first.effective_seed == second.effective_seed
    return has_same_window and has_same_seed and first.repeats == second.repeats


def tell_sources(order: Order) -> None:
    """Let each source know how it will be shuffled, so that it can warn if that is going to be slow."""
    if isinstance(order, BlockOrder):
        window = order.layout.window
    elif order.shuffle or any(map(_shuffles_fully, sampler_chain.layers_of(order.sampler))):
        window = None
    else:
        return
    for leaf in leaves_of(order.dataset):
        if isinstance(leaf, Source):
            leaf.expect_shuffle(window)


def warn_of_listed_shuffle(order: Order) -> None:
    """Without a seed the shuffle is torch's, which makes a list of all indices for each epoch."""
    sampler = order.sampler
    if type(sampler) is not data.RandomSampler or sampler.replacement or order.seed is not None:
        return
    if len(sampler.data_source) > _MOST_LISTED:
        warn(
            f"Without seed=, shuffling {len(sampler.data_source):,} samples takes about 40 bytes for each, "
            "and a long time before each epoch. With seed= it takes neither."
        )


def own_order(loader: data.DataLoader[Any], options: Options) -> Order | None:
    """The order that replaces the loader's samplers, or None where they stay as they are."""
    if options.effective_seed is None or isinstance(loader.dataset, data.IterableDataset):
        return None
    order = _order_of_samplers(loader, options.effective_seed, _STOCK_BATCH_SAMPLERS)
    if order.gives_batches and _is_settled_within(order.sampler, options):
        return None
    order.dealing = replace(order.dealing, shard_option=options.shard, tail=options.tail)
    order = _simplified(order)
    if options.repeats > 1 and not _repeats_already(order.sampler):
        order.dealing = replace(order.dealing, repeats=int(options.repeats))
        check_repeats(order)
    if order.dealing.shard_option and order.distributed_sampler is not None:
        raise ValueError("sharding on top of a DistributedSampler would shard twice: remove the sampler")
    if options.sizes is not None:
        budget = _budget(order, options)
        return BudgetedOrder(
            order.dataset, order.dealing, order.seed, order.shuffle, order.sampler, budget=budget
        )
    if order.sampler is None and options.shuffles_blocks:
        return _block_order(order, options, loader.sampler)
    if order.sampler is None:
        return PermutedOrder(order.dataset, order.dealing, order.seed, order.shuffle)
    # A copy whose repeats were turned off must not go on showing its original's sampler.
    if order.dealing.shard_option or order.dealing.repeats > 1 or _repeats_already(loader.sampler):
        return order
    return None


def current_order(loader: data.DataLoader[Any], own: Order | None, seed: int | None) -> Order | None:
    """From the attributes as they are now, since subclasses swap the batch sampler after `__init__`."""
    if isinstance(loader.dataset, data.IterableDataset):
        return None
    if own is None:
        return _order_of_samplers(loader, seed)
    batches: Any = loader.batch_sampler
    if batches is None:
        return own
    order_within: object = getattr(getattr(batches, "sampler", None), "order", None)
    if type(batches) in _STOCK_BATCH_SAMPLERS and order_within is own:
        if not own.gives_batches:
            own.dealing = replace(own.dealing, batch_size=batches.batch_size)
        return own
    order = _order_of_samplers(loader, seed)
    if _ours_within(batches) is None:
        order.dealing = replace(order.dealing, shard_option=own.dealing.shard_option, tail=own.dealing.tail)
    return order


def _order_of_samplers(
    loader: data.DataLoader[Any], seed: int | None, looked_into: tuple[type, ...] = (data.BatchSampler,)
) -> Order:
    """What torch would make of the loader's attributes."""
    batches: Any = loader.batch_sampler
    if batches is None:
        return SampledOrder(loader.dataset, Dealing(None), seed, sampler=loader.sampler)
    if type(batches) in looked_into:
        dealing = Dealing(batches.batch_size, batches.drop_last)
        return SampledOrder(loader.dataset, dealing, seed, sampler=batches.sampler)
    return SampledOrder(loader.dataset, Dealing(None), seed, sampler=batches, gives_batches=True)


def _shuffles_fully(sampler: Any) -> bool:
    if type(sampler) is data.DistributedSampler:
        return sampler.shuffle
    return type(sampler) in _SHUFFLING_SAMPLERS


def _ours_within(sampler: Any) -> OrderSampler | None:
    return next((each for each in sampler_chain.layers_of(sampler) if isinstance(each, OrderSampler)), None)


def _is_settled_within(batch_sampler: Any, options: Options) -> bool:
    """Whether it wraps an order of ours with all the sharding, budget and repeats of `options`."""
    ours = _ours_within(batch_sampler)
    if ours is None:
        return False
    lacks_shard = options.shard and not ours.order.dealing.shard_option
    lacks_budget = options.sizes is not None and not isinstance(ours.order, BudgetedOrder)
    lacks_repeats = options.repeats > 1 and not _repeats_already(ours)
    return not (lacks_shard or lacks_budget or lacks_repeats)


def _repeats_already(sampler: Any) -> bool:
    ours = _ours_within(sampler)
    return ours is not None and ours.order.dealing.repeats > 1


def _simplified(order: Order) -> Order:
    """Samplers that only stand for "all of it, shuffled or not" give way to our order."""
    sampler = order.sampler
    if getattr(sampler, "data_source", None) is not order.dataset:
        return order
    if isinstance(sampler, OrderSampler):
        return _taken_over(order, sampler.order)
    if type(sampler) is data.SequentialSampler:
        return replace(order, sampler=None)
    is_permutation = type(sampler) is data.RandomSampler and not sampler.replacement
    if is_permutation and sampler.num_samples == len(sampler.data_source):
        return replace(order, sampler=None, shuffle=True)
    return order


def _taken_over(order: Order, theirs: Order) -> Order:
    """`theirs` is another loader's, whose sampler was copied along with its options."""
    dealing = replace(order.dealing, shard_option=order.dealing.shard_option or theirs.dealing.shard_option)
    if theirs.gives_batches:
        dealing = replace(dealing, batch_size=None)
    return SampledOrder(
        order.dataset, dealing, order.seed, theirs.shuffle, theirs.sampler, theirs.gives_batches
    )


def _block_order(order: Order, options: Options, sampler: Any) -> BlockOrder:
    """A copy of a loader keeps the layout, which takes a sort to find for a large Subset."""
    window, layout = parse_size(options.shuffle_window), None
    theirs = getattr(sampler, "order", None)
    if isinstance(theirs, BlockOrder) and theirs.dataset is order.dataset and theirs.window == window:
        layout = theirs.known_layout
    return BlockOrder(order.dataset, order.dealing, order.seed, True, window=window, known_layout=layout)


def _budget(order: Order, options: Options) -> Budget:
    batch_size = order.dealing.batch_size
    if batch_size is None:
        raise ValueError(
            "batch_budget makes the batches, so it cannot go with batch_sampler or batch_size=None"
        )
    if order.distributed_sampler is not None:
        warn(
            "With batch_budget and a DistributedSampler, ranks get different numbers of batches, which hangs "
            "distributed training. Use shard=True in place of the sampler."
        )
    most_samples = batch_size if batch_size > 1 else None
    budget = Budget(options.sizes, options.batch_budget, options.budget_measure, most_samples)
    if budget.sizes.shape[1] != len(order.dataset):
        raise ValueError(f"there are {budget.sizes.shape[1]:,} sizes for {len(order.dataset):,} samples")
    oversized = budget.oversized()
    if len(oversized):
        index = int(oversized[0])
        sizes = zip(budget.names, budget.sizes[:, index], strict=True)
        held = ", ".join(f"{name} {size:.15g}" for name, size in sizes)
        raise ValueError(
            f"{describe_sample(order.dataset, index)} is over batch_budget={options.batch_budget} by itself: "
            f"it has {held}. Samples over the budget: {len(oversized):,}."
        )
    return budget
