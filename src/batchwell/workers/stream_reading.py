"""Making the next batch of an iterable dataset, with a bookmark from which another process can go on."""

from __future__ import annotations

import itertools
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from batchwell.base import torch_private
from batchwell.base.containers import pickle_compactly
from batchwell.base.generators import GeneratorStates
from batchwell.base.scope import BatchScope
from batchwell.transport.stacking import Allocate
from batchwell.workers.reading import collate
from batchwell.workers.status import Status, clock
from batchwell.workers.task import Bookmark, Failure, Opening, Pull, Recipe, Result


def is_stateful(dataset: Any) -> bool:
    return all(callable(getattr(dataset, name, None)) for name in ("state_dict", "load_state_dict"))


def seed_as_torch_does(base_seed: int, worker: int) -> None:
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    np.random.seed(torch_private.worker_numpy_seed(base_seed, worker))


class StreamReader:
    def __init__(self, recipe: Recipe, status: Status, worker: int | None) -> None:
        self._recipe = recipe
        self._status = status
        self._worker = worker
        self._base_seed = recipe.base_seed
        self._items: Iterator[Any] = iter(())
        self._samples = 0
        self._ended = False

    def open(self, opening: Opening) -> None:
        dataset, bookmark = self._recipe.dataset, opening.bookmark
        self._opening, self._samples, self._ended = opening, bookmark.samples, True
        if self._worker is not None and opening.base_seed != self._base_seed:
            self._base_seed = opening.base_seed
            seed_as_torch_does(self._base_seed, self._worker)
        if opening.shared_seed is not None:
            torch_private.seed_datapipe(dataset, opening.shared_seed)
        if bookmark.dataset_state is not None:
            dataset.load_state_dict(pickle.loads(bookmark.dataset_state))
        self._items = iter(()) if bookmark.ended else iter(dataset)
        self._ended = bookmark.ended
        if bookmark.generators is not None:
            bookmark.generators.restore()

    def read(self, pull: Pull, allocate: Allocate | None = None) -> Result:
        result, samples, start = Result(), [], clock()
        self._status.enter(0)
        try:
            if pull.opening is not None:
                self.open(pull.opening)
            count = self._opening.batch_size or 1
            positions = range(self._samples, self._samples + count)
            with BatchScope((*self._opening.key, self._worker or 0), positions, self._status.cursor) as scope:
                for sample in itertools.islice(self._items, 0 if self._ended else count):
                    samples.append(sample)
                    self._samples += 1
                    self._status.enter(min(len(samples), count - 1))
                self._ended = len(samples) < count
                if samples and not (self._ended and self._opening.drop_last):
                    unit = samples if self._recipe.batched else samples[0]
                    collate(self._recipe, self._status, unit, allocate, result)
            result.transform_seconds = scope.transform_seconds
            result.bookmark = self._bookmark()
        except Exception as error:
            return Result(failures=[Failure("exception", 0, error=error, index=self._samples)])
        result.samples = len(samples)
        result.read_seconds = clock() - start - result.transform_seconds - result.collate_seconds
        return result

    def _bookmark(self) -> Bookmark:
        if not is_stateful(self._recipe.dataset):
            return Bookmark(self._samples, self._ended)
        state = pickle_compactly(self._recipe.dataset.state_dict())
        generators = None if self._worker is None else GeneratorStates.capture()
        return Bookmark(self._samples, self._ended, state, generators)
