"""Random generators that a dataset or its transforms hold, which the loader can neither seed nor save."""

from __future__ import annotations

import functools
import random
import types
from collections.abc import Iterator
from typing import Any, get_args

from batchwell.order import held_generators
from batchwell.order.held_generators import Generator
from batchwell.workers.holdings.user_code import SAMPLE_METHODS
from batchwell.workers.holdings.walk import walk
from batchwell.workers.task import Recipe, Result

WHAT_A_COPY_DOES = (
    "a random generator that the dataset holds. Each worker has a copy, so workers and epochs may repeat "
    "each other's draws. A resume, a replaced worker or threads= gives other samples. Draw from "
    "batchwell.rng() instead."
)
_BATCHES_WATCHED = 4


def stored_generators(dataset: Any, collate_fn: Any = None) -> dict[str, Generator]:
    """Each by the expression that leads to it. The three that the loader seeds are not among them."""
    held = [*_held_by(dataset, "dataset"), *_held_by(collate_fn, "collate_fn")]
    held += [named for _, item in held for named in _globals_used_by(item)]
    return {place: item for place, item in held if _is_generator(item) and held_generators.private([item])}


class GeneratorWatch:
    """Looks for draws from those generators. Many datasets have one only to set themselves up."""

    def __init__(self, dataset: Any, collate_fn: Any = None, warns: bool = False) -> None:
        self._holders, self._warns = (dataset, collate_fn), warns
        self._batches_seen = 0
        self._survey()

    @classmethod
    def of(cls, recipe: Recipe) -> GeneratorWatch:
        """For whoever makes the recipe's batches."""
        return cls(recipe.dataset, recipe.collate_fn, recipe.warns_of_generators)

    @property
    def has_found_any(self) -> bool:
        """If so, a batch may depend on which batches its worker has made before."""
        return bool(self._generators)

    def drawn_from(self) -> list[str]:
        """The expressions that lead to those whose state has changed."""
        now = held_generators.to_texts(self._generators.values())
        pairs = zip(self._generators, self._states, now, strict=True)
        return [place for place, before, after in pairs if before != after]

    def look_after(self, result: Result) -> None:
        """Put a warning into one of the first results, if there were draws."""
        if self._batches_seen >= _BATCHES_WATCHED or not result.has_batch:
            return
        self._batches_seen += 1
        if self._warns and result.notice is None and (places := self.drawn_from()):
            self._warns = False
            result.notice = f"Samples draw from {places[0]}, {WHAT_A_COPY_DOES}"
        if self._batches_seen == 1:  # the first sample may have made one
            self._survey()

    def _survey(self) -> None:
        self._generators = stored_generators(*self._holders)
        self._states = held_generators.to_texts(self._generators.values())


def _held_by(holder: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each of `multiprocessing`'s locks holds a generator of `tempfile`'s, for its own name."""
    for held in walk(holder, stops_at=lambda item: type(item).__module__ == "tempfile"):
        yield held.place.replace("dataset", name, 1), held.item


def _is_generator(item: Any) -> bool:
    return issubclass(type(item), get_args(Generator)) and type(item) is not random.SystemRandom


def _globals_used_by(item: Any) -> Iterator[tuple[str, Any]]:
    """The variables of modules that a function names, or the methods of a dataset or a transform."""
    kind: type = type(item)
    for function in [item] if kind is types.FunctionType else _methods_of(kind):
        variables = function.__globals__
        for name in variables.keys() & function.__code__.co_names:
            yield f"{function.__module__}.{name}", variables[name]


@functools.lru_cache(maxsize=256)
def _methods_of(kind: type) -> list[types.FunctionType]:
    """If it reads or transforms samples. torch's own base classes have many, and draw nothing."""
    members = [vars(base) for base in kind.__mro__ if not str(base.__module__).startswith("torch.")]
    if all(each.keys().isdisjoint(SAMPLE_METHODS) for each in members):
        return []
    return [member for each in members for member in each.values() if type(member) is types.FunctionType]
