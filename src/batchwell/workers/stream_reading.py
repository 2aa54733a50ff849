"""Making the next batch of an iterable dataset, with a bookmark from which another process can go on."""

from __future__ import annotations

import inspect
import pickle
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchwell.base.generators import GeneratorStates
from batchwell.base.scope import BatchScope
from batchwell.libraries import torch_private
from batchwell.memory.containers import pickle_compactly
from batchwell.transport.collation import Allocate
from batchwell.workers.processes.status import Status, clock
from batchwell.workers.reading import collate, seal
from batchwell.workers.task import Bookmark, Failure, Opening, Pull, Recipe, Result


def is_stateful(dataset: Any) -> bool:
    if not all(callable(getattr(dataset, name, None)) for name in ("state_dict", "load_state_dict")):
        return False
    try:
        inspect.signature(dataset.state_dict).bind()
    except TypeError:  # it wants figures from a loader of its own kind
        return False
    return True


def seed_as_torch_does(base_seed: int, worker: int) -> None:
    random.seed(base_seed + worker)
    torch.default_generator.manual_seed(base_seed + worker)
    np.random.seed(torch_private.worker_numpy_seed(base_seed, worker))


@dataclass(slots=True)
class LoadedOnce:
    """Some datasets (Hugging Face's) start every later pass from the state that was last loaded."""

    state_before: bytes | None = None
    first_state_after: bytes | None = None


class StreamReader:
    def __init__(self, recipe: Recipe, status: Status, worker: int | None, loaded: LoadedOnce) -> None:
        self._recipe = recipe
        self._status = status
        self._worker = worker or 0
        self._loaded = loaded
        self._is_stateful = is_stateful(recipe.dataset)
        self._owns_generators = worker is not None or recipe.seeded
        self._base_seed = None if worker is None else recipe.base_seed
        self._items: Iterator[Any] = iter(())
        self._samples = 0
        self._ended = False
        self._is_first = True

    def open(self, opening: Opening) -> None:
        dataset, bookmark = self._recipe.dataset, opening.bookmark
        self._opening, self._samples, self._ended, self._is_first = opening, bookmark.samples, True, True
        if self._owns_generators and opening.base_seed != self._base_seed:
            self._base_seed = opening.base_seed
            seed_as_torch_does(self._base_seed, self._worker)
        if opening.shared_seed is not None:
            torch_private.seed_datapipe(dataset, opening.shared_seed)
        if bookmark.dataset_state is not None:
            self._loaded.state_before = self._loaded.state_before or pickle_compactly(dataset.state_dict())
            dataset.load_state_dict(pickle.loads(bookmark.dataset_state))
        self._items = iter(()) if bookmark.ended else iter(dataset)
        self._ended = bookmark.ended
        if bookmark.generators is not None and self._owns_generators:
            bookmark.generators.restore()

    def read(self, pull: Pull, allocate: Allocate | None = None) -> Result:
        result, start = Result(), clock()
        self._status.enter(0)
        try:
            if pull.opening is not None:
                self.open(pull.opening)
            count = self._opening.batch_size or 1
            positions = range(self._samples, self._samples + count)
            key = (*self._opening.key, self._worker)
            deferral = None if self._recipe.offload is None else self._recipe.offload.begin(None)
            with BatchScope(key, positions, self._status.cursor, deferral) as scope:
                samples = self._take(count)
                if self._is_first and self._began_from_old_state():
                    scope.rewind()
                    samples = self._take(count)
                if samples and not (self._ended and self._opening.drop_last):
                    unit = samples if self._recipe.batched else samples[0]
                    collate(self._recipe, self._status, unit, allocate, result)
                seal(scope, self._status, allocate, result)
            result.transform_seconds = scope.transform_seconds
            result.bookmark = self._bookmark()
        except Exception as error:
            return Result(failures=[Failure("exception", 0, error=error, index=self._samples)])
        result.samples = len(samples)
        result.read_seconds = clock() - start - result.transform_seconds - result.collate_seconds
        return result

    def _take(self, count: int) -> list[Any]:
        samples: list[Any] = []
        while len(samples) < count and not self._ended:
            self._status.enter(len(samples))
            try:
                samples.append(next(self._items))  # never iter() again: that may start it over
                self._samples += 1
            except StopIteration:
                self._ended = True
        return samples

    def _began_from_old_state(self) -> bool:
        """After a pass's first batch. If so, the dataset is put back and the pass opened anew."""
        self._is_first = False
        dataset, loaded = self._recipe.dataset, self._loaded
        if loaded.state_before is None:
            return False
        state = pickle_compactly(dataset.state_dict())
        if self._opening.bookmark.dataset_state is not None:
            loaded.first_state_after = state
            return False
        state_before, loaded.state_before = loaded.state_before, None
        if not _same_state(state, loaded.first_state_after):
            return False
        dataset.load_state_dict(pickle.loads(state_before))
        self.open(self._opening)
        return True

    def _bookmark(self) -> Bookmark:
        if not self._is_stateful:
            return Bookmark(self._samples, self._ended)
        state = pickle_compactly(self._recipe.dataset.state_dict())
        generators = GeneratorStates.capture() if self._owns_generators else None
        return Bookmark(self._samples, self._ended, state, generators)


def _same_state(one: bytes, other: bytes | None) -> bool:
    try:
        return other is not None and (one == other or bool(pickle.loads(one) == pickle.loads(other)))
    except (ValueError, RuntimeError):  # it holds arrays
        return False
