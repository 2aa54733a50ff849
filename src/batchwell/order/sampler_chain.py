"""A user's sampler and those that it wraps: their epoch, their generators and their own state."""

from __future__ import annotations

import itertools
from typing import Any

from torch.utils import data

from batchwell.order import held_generators, own_state
from batchwell.order.held_generators import Generator, Isolation
from batchwell.order.own_state import OwnState

STOCK_SAMPLERS = (
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_MOST_LAYERS = 8


def layers_of(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps, outermost first."""
    layers: list[Any] = []
    while sampler is not None and len(layers) < _MOST_LAYERS:
        layers.append(sampler)
        held = getattr(sampler, "__dict__", {})
        named = (held[name] for name in ("sampler", "batch_sampler", "_batch_sampler") if name in held)
        typed = (value for value in held.values() if isinstance(value, data.Sampler))
        sampler = next(itertools.chain(named, typed), None)
    return layers


def epoch_of(sampler: Any) -> int | None:
    """The `epoch` of the outermost layer that has one."""
    epochs = (getattr(each, "epoch", None) for each in layers_of(sampler))
    return next((epoch for epoch in epochs if type(epoch) is int and epoch >= 0), None)


def put_epoch(sampler: Any, epoch: int) -> None:
    """Set the epoch of the outermost layer that has one."""
    for each in layers_of(sampler):
        if callable(getattr(each, "set_epoch", None)):
            each.set_epoch(epoch)
            return
        if type(getattr(each, "epoch", None)) is int:
            each.epoch = epoch
            return


def generators_of(sampler: Any) -> list[Generator]:
    """Those that its layers hold as attributes."""
    return held_generators.held_by(layers_of(sampler))


def holder_of_state(sampler: Any) -> Any:
    """The outermost layer that has a `state_dict`, or None."""
    return next(filter(own_state.is_stateful, layers_of(sampler)), None)


def state_before_pass(sampler: Any, with_generators: bool) -> OwnState | None:
    """None if it has none. The generators matter only without a seed, which would set them anew."""
    state = own_state.ask_if_ready(holder_of_state(sampler))
    held = held_generators.private(generators_of(sampler)) if with_generators else []
    if state is None and not held:
        return None
    return OwnState(state, generators=held_generators.to_texts(held))


def load_before_pass(sampler: Any, state: OwnState) -> None:
    """Afterwards `iter(sampler)` does what it would have done next when `state` was taken."""
    holder = holder_of_state(sampler)
    if holder is not None and state.holder is not None:
        isolation = Isolation()
        continues_old_pass = isolation.run(lambda: _continues_old_pass(sampler, holder, state.holder))
        own_state.give(holder, state.holder)
        if continues_old_pass:
            isolation.run(lambda: _begin_pass(sampler, holder, 1))
    held = held_generators.private(generators_of(sampler))
    if len(held) == len(state.generators):  # some are made only by the first pass
        held_generators.from_texts(held, state.generators)


def _continues_old_pass(sampler: Any, holder: Any, state: bytes | None) -> bool:
    """Whether loading makes the next `iter()` go on with the saved pass, where others begin a new one.

    Many samplers are written so, for torchdata. Then that `iter()` must be spent. To find out, this compares
    two passes of one item each with one pass of two items.
    """
    own_state.give(holder, state)
    after_one = _begin_pass(sampler, holder, 1)
    if after_one is None:
        return True  # the saved pass was at its end
    after_one_and_one = _begin_pass(sampler, holder, 1)
    if after_one_and_one is None:
        return False  # each of its passes goes on where the last one stopped, loaded or not
    own_state.give(holder, state)
    after_two = _begin_pass(sampler, holder, 2)
    if after_two is None:
        return True  # the saved pass had one item left
    state_counts_items = not own_state.is_same(after_one, after_two)
    second_pass_began_anew = not own_state.is_same(after_one_and_one, after_two)
    return state_counts_items and second_pass_began_anew


def _begin_pass(sampler: Any, holder: Any, count: int) -> bytes | None:
    """Take `count` items of a new pass. Returns the state after them, or None if the pass had fewer."""
    taken = list(itertools.islice(sampler, count))
    return own_state.ask(holder) if len(taken) == count else None
