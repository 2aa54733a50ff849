"""Random generators that a dataset or its transforms hold, which the loader can neither seed nor save."""

from __future__ import annotations

import random
from typing import Any, get_args

from batchwell.order import held_generators
from batchwell.order.held_generators import Generator
from batchwell.workers.holdings.walk import held_objects
from batchwell.workers.task import Recipe, Result

WHAT_A_COPY_DOES = (
    "a random generator that the dataset holds. Workers and epochs repeat each other's draws unless "
    "worker_init_fn seeds it anew, and a resume or a replaced worker gives other samples. Draw from "
    "batchwell.rng() instead."
)
_BATCHES_WATCHED = 4


def stored_generators(dataset: Any) -> dict[str, Generator]:
    """Each by the expression that leads to it. The global ones are not among them."""
    found = {}
    for place, item in held_objects(dataset):
        is_generator = issubclass(type(item), get_args(Generator)) and type(item) is not random.SystemRandom
        if is_generator and held_generators.private([item]):
            found[place] = item
    return found


def holds_generator(dataset: Any) -> bool:
    """If so, a batch may depend on which batches its worker has made before."""
    return bool(stored_generators(dataset))


class GeneratorWatch:
    """Looks for draws from the generators that a dataset holds. Many have one only to set themselves up."""

    def __init__(self, dataset: Any) -> None:
        self._generators = stored_generators(dataset)
        self._states = held_generators.to_texts(self._generators.values())
        self._batches_left = _BATCHES_WATCHED if self._generators else 0

    @classmethod
    def of(cls, recipe: Recipe) -> GeneratorWatch:
        """It watches nothing unless the recipe asks for it."""
        return cls(recipe.dataset if recipe.watches_generators else None)

    def drawn_from(self) -> list[str]:
        """The expressions that lead to those whose state has changed."""
        now = held_generators.to_texts(self._generators.values())
        pairs = zip(self._generators, self._states, now, strict=True)
        return [place for place, before, after in pairs if before != after]

    def look_after(self, result: Result) -> None:
        """Put a warning into one of the first results, if there were draws."""
        if not self._batches_left or not result.has_batch or result.notice is not None:
            return
        self._batches_left -= 1
        if places := self.drawn_from():
            self._batches_left = 0
            result.notice = f"Samples draw from {places[0]}, {WHAT_A_COPY_DOES}"
