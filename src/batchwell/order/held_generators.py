"""The random generators that a sampler or dataset holds as attributes, and keeping draws to themselves."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from batchwell.libraries import generators
from batchwell.libraries.generators import GeneratorStates

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
Answer = TypeVar("Answer")


class Isolation:
    """Gives the code that it runs the global and the `held` generators in states of its own."""

    def __init__(self, held: Sequence[Generator] = ()) -> None:
        self._held = held
        self._states = self._capture()

    def run(self, function: Callable[[], Answer]) -> Answer:
        """Call `function`, going on from the states that the last call left."""
        outer = self._capture()
        try:
            self._restore(self._states)
            answer = function()
            self._states = self._capture()
            return answer
        finally:
            self._restore(outer)

    def _capture(self) -> tuple[GeneratorStates, list[Any]]:
        return GeneratorStates.capture(), [_get_state(each) for each in self._held]

    def _restore(self, states: tuple[GeneratorStates, list[Any]]) -> None:
        states[0].restore()
        for generator, state in zip(self._held, states[1], strict=True):
            _set_state(generator, state)


def held_by(holders: Iterable[Any]) -> list[Generator]:
    """Each once, in an order that stored state and seeded orders depend on."""
    found = {}
    for holder in holders:
        for value in getattr(holder, "__dict__", {}).values():
            if isinstance(value, Generator) and type(value) is not random.SystemRandom:
                found[id(value)] = value
    return list(found.values())


def private(held: Iterable[Generator]) -> list[Generator]:
    """Without the global ones, which are the trainer's: `torch.manual_seed` returns one of them."""
    global_ones = (torch.default_generator, vars(np.random.mtrand)["_rand"], vars(random)["_inst"])
    return [each for each in held if not any(each is one for one in global_ones)]


def reseed(generator: Generator, seed: int) -> None:
    """Seed a generator of any kind from 128 bits."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed >> 65)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed >> 96)


def to_texts(held: Iterable[Generator]) -> tuple[str, ...]:
    """Their states, for saved state."""
    return tuple(_to_text(_get_state(each)) for each in held)


def from_texts(held: Iterable[Generator], texts: Iterable[str]) -> None:
    """Give them the states that `to_texts` took."""
    for generator, text in zip(held, texts, strict=True):
        if isinstance(generator, torch.Generator):
            generator.set_state(generators.torch_state_from_text(text))
        elif isinstance(generator, random.Random):
            version, words, gauss = json.loads(text)
            generator.setstate((version, tuple(words), gauss))
        else:
            _set_state(generator, json.loads(text))


def _to_text(state: Any) -> str:
    if isinstance(state, torch.Tensor):
        return generators.torch_state_to_text(state)
    return json.dumps(state, default=np.ndarray.tolist)


def _get_state(generator: Generator) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def _set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
