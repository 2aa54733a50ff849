"""Running a user's sampler so that its random draws can be had again: seeded, or recorded and replayed."""

from __future__ import annotations

import inspect
import itertools
import json
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from batchwell.base import generators
from batchwell.base.generators import GeneratorStates
from batchwell.base.scope import derive_seed

_GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_STOCK_SAMPLERS = (
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_MOST_LAYERS = 8


def sampler_chain(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps, outermost first."""
    chain: list[Any] = []
    while sampler is not None and len(chain) < _MOST_LAYERS:
        chain.append(sampler)
        held = getattr(sampler, "__dict__", {})
        named = (held[name] for name in ("sampler", "batch_sampler", "_batch_sampler") if name in held)
        typed = (value for value in held.values() if isinstance(value, data.Sampler))
        sampler = next(itertools.chain(named, typed), None)
    return chain


def epoch_of(sampler: Any) -> int | None:
    epochs = (getattr(each, "epoch", None) for each in sampler_chain(sampler))
    return next((epoch for epoch in epochs if type(epoch) is int and epoch >= 0), None)


def put_epoch(sampler: Any, epoch: int) -> None:
    for each in sampler_chain(sampler):
        if callable(getattr(each, "set_epoch", None)):
            each.set_epoch(epoch)
            return
        if type(getattr(each, "epoch", None)) is int:
            each.epoch = epoch
            return


def seeded_draws(sampler: Any, at_once: int, *key: int) -> Iterator[Any]:
    """The sampler's output with all generators seeded from `key`; the trainer's own stay as they are."""
    for number, generator in enumerate(_own_generators(sampler)):
        _seed(generator, derive_seed(*key, "sampler", number))
    with generators.generators_put_back():
        generators.seed_generators(derive_seed(*key, "sampler"))
        items = iter(sampler)
        states = GeneratorStates.capture()
    return _isolated(items, states, sampler, at_once)


def recorded_draws(sampler: Any, snapshots: dict[str, Any], lazy: bool) -> Iterator[Any]:
    """Draw as torch's loader would, and note the generators' states in `snapshots` for `replayed_draws`.

    A `lazy` sampler is not touched until the first item is asked for, as inside torch's BatchSampler.
    """
    items = None
    if not lazy:
        if not inspect.isgeneratorfunction(getattr(type(sampler), "__iter__", None)):
            snapshots["iter"] = take_snapshot(sampler)
        items = iter(sampler)

    def begin() -> Iterator[Any]:
        snapshots["next"] = take_snapshot(sampler)
        yield sampler if items is None else _Started(items)

    return itertools.chain.from_iterable(begin())


def replayed_draws(sampler: Any, snapshots: dict[str, Any], at_once: int) -> Iterator[Any]:
    with generators.generators_put_back():
        _restore(sampler, snapshots.get("iter", snapshots["next"]))
        items = iter(sampler)
        if "iter" in snapshots:
            _restore(sampler, snapshots["next"])
        states = GeneratorStates.capture()
    return _isolated(items, states, sampler, at_once)


def take_snapshot(sampler: Any) -> dict[str, Any]:
    """Strings and numbers only."""
    return {
        "global": GeneratorStates.capture().to_plain(),
        "own": [*map(_state_of, _own_generators(sampler))],
    }


class _Started:
    """Some iterators start over when `iter` is called on them again."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return self._items


def _isolated(items: Iterator[Any], states: GeneratorStates, sampler: Any, at_once: int) -> Iterator[Any]:
    if type(sampler) in _STOCK_SAMPLERS:  # nothing can steer these during a pass, so reading ahead is safe
        at_once = max(at_once, 8192)

    def blocks(states: GeneratorStates) -> Iterator[list[Any]]:
        while True:
            with generators.generators_put_back():
                states.restore()
                block = list(itertools.islice(_Started(items), at_once))
                states = GeneratorStates.capture()
            yield block
            if len(block) < at_once:
                return

    return itertools.chain.from_iterable(blocks(states))


def _own_generators(sampler: Any) -> list[Any]:
    held = (value for layer in sampler_chain(sampler) for value in getattr(layer, "__dict__", {}).values())
    usable = (
        each for each in held if isinstance(each, _GENERATOR_TYPES) and type(each) is not random.SystemRandom
    )
    return list({id(each): each for each in usable}.values())


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed >> 65)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed >> 96)


def _state_of(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return generators.torch_state_to_text(generator.get_state())
    if isinstance(generator, random.Random):
        return json.dumps(generator.getstate())
    is_modern = isinstance(generator, np.random.Generator)
    state = generator.bit_generator.state if is_modern else generator.get_state(legacy=False)
    return json.dumps(state, default=np.ndarray.tolist)


def _restore(sampler: Any, snapshot: dict[str, Any]) -> None:
    GeneratorStates.from_plain(snapshot["global"]).restore()
    for generator, text in zip(_own_generators(sampler), snapshot["own"], strict=True):
        if isinstance(generator, torch.Generator):
            generator.set_state(generators.torch_state_from_text(text))
        elif isinstance(generator, random.Random):
            version, words, gauss = json.loads(text)
            generator.setstate((version, tuple(words), gauss))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = json.loads(text)
        else:
            generator.set_state(json.loads(text))


def check_snapshots(sampler: Any, snapshots: dict[str, Any]) -> None:
    """Raises if they cannot be replayed with this sampler. Changes nothing."""
    present = take_snapshot(sampler)
    try:
        for snapshot in snapshots.values():
            _restore(sampler, snapshot)
    finally:
        _restore(sampler, present)
