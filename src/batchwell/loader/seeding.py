"""Where a pass's randomness comes from: the seed, or else the generators that torch's loader draws from.

Without a seed, a resumed script may bring the global generators into states that earlier epochs began from.
A *mark* is a hash of such a state. Marks are saved as *spent*, so that no epoch is drawn twice.
"""

from __future__ import annotations

import pickle
import random
import zlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchwell.base.scope import derive_seed
from batchwell.libraries.generators import generators_put_back, seed_generators
from batchwell.loader.settings import Settings
from batchwell.order.sampler_run import take_snapshot
from batchwell.progress.place import History, Place

_MOST_MARKS = 512  # the oldest are kept, as a script that is run again begins with those


@dataclass(frozen=True, slots=True)
class Seeding:
    """The seeds of one pass."""

    settings: Settings
    running_workers_seed: int | None
    """The base seed of workers that go on from an earlier pass, or from an earlier start of this one."""

    def draw(self) -> int:
        """As torch's loader draws its base seed."""
        seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self.settings.generator)
        return int(seed.item())

    def starts_workers(self, place: Place) -> bool:
        """Whether torch's loader would start workers for this pass."""
        return self.settings.num_workers > 0 and self._kept_seed(place) is None

    def do_workers_live_on(self, place: Place) -> bool:
        """Whether they are those of the last pass, or stand in for them after a resume. `close` ends that."""
        has_earlier_workers = self.running_workers_seed is not None or place.is_loaded
        return self.settings.persistent_workers and has_earlier_workers

    def settle(self, place: Place) -> Place:
        """`place` with the seeds that have to be remembered."""
        if self.settings.seed is None and place.base_seed is None:
            place = place._replace(base_seed=self._new_base_seed(place))
        if not self.settings.persistent_workers:
            return place
        history = place.history
        if not self.do_workers_live_on(place) or history.workers_epoch is None:
            history = history._replace(workers_epoch=place.epoch)
        return place._replace(history=history._replace(workers_seed=place.base_seed))

    def base_seed(self, place: Place, rank: int) -> int:
        """What a worker's generators are seeded from in this pass."""
        if self.settings.seed is not None:
            return derive_seed(self.settings.seed, place.epoch, "base", rank) >> 66
        assert place.base_seed is not None
        return place.base_seed

    def workers_seed(self, place: Place, rank: int) -> int:
        """Persistent workers keep the base seed of their first epoch."""
        first_epoch = place.history.workers_epoch
        if self.settings.persistent_workers and first_epoch is not None:
            place = place._replace(epoch=first_epoch)
        return self.base_seed(place, rank)

    def key(self, place: Place) -> tuple[int, ...]:
        """Without a seed, equal base seeds give equal draws as in torch, but persistent workers keep one."""
        if self.settings.seed is not None:
            return self.settings.seed, place.epoch
        assert place.base_seed is not None
        return place.base_seed, place.epoch * self.settings.persistent_workers

    def marked(self, place: Place) -> Place:
        """Without a seed: `place` with a note of the generators' states, before the pass draws from them."""
        marks = place.history.generator_marks
        if self.settings.seed is not None or len(marks) >= _MOST_MARKS:
            return place
        marks = (*marks, *_marks(self.settings.generator))
        return place._replace(history=place.history._replace(generator_marks=marks))

    def _kept_seed(self, place: Place) -> int | None:
        if place.is_loaded and self.settings.persistent_workers and place.history.workers_seed is not None:
            return place.history.workers_seed
        return self.running_workers_seed

    def _new_base_seed(self, place: Place) -> int:
        kept = self._kept_seed(place)
        if kept is not None:
            return kept
        mark = _torch_mark(self.settings.generator) if place.history.spent_marks else None
        if mark in place.history.spent_marks:
            return derive_seed(mark, place.epoch, "base") >> 66
        return self.draw()


def would_repeat_an_epoch(place: Place, sampler: Any) -> bool:
    """After a resume, a script that seeds the global generators at its start has them in their old states."""
    if not place.history.spent_marks:
        return False
    is_torchs = type(sampler).__module__.startswith("torch.")  # those draw from torch's generator alone
    marks = [_torch_mark(None)] if is_torchs else _marks(None)
    return not set(marks).isdisjoint(place.history.spent_marks)


def unspent_snapshot(place: Place, sampler: Any) -> dict[str, Any]:
    """Other states of the global generators, for the sampler alone."""
    with generators_put_back():
        seed_generators(derive_seed(*_marks(None), place.epoch, "resumed"))
        return take_snapshot(sampler)


def spent_marks(history: History, generator: torch.Generator | None) -> tuple[int, ...]:
    """The states of the generators from which a resumed run must not begin a pass."""
    if not history.generator_marks:
        return history.spent_marks
    present = _marks(generator)  # one that nobody has drawn from decides nothing
    counts = Counter(history.generator_marks)  # and a state that came twice is the user's choice
    new = [mark for mark, count in counts.items() if count == 1 and mark not in present]
    return tuple(dict.fromkeys([*history.spent_marks, *new]))[:_MOST_MARKS]


def _marks(generator: torch.Generator | None) -> list[int]:
    """A hash of the state of each global generator, and of the loader's own."""
    states = (random.getstate(), np.random.get_state(legacy=False))
    marks = [_torch_mark(None), *(zlib.crc32(pickle.dumps(state, 4)) for state in states)]
    return marks if generator in (None, torch.default_generator) else [*marks, _torch_mark(generator)]


def _torch_mark(generator: torch.Generator | None) -> int:
    return zlib.crc32((generator or torch.default_generator).get_state().numpy().data)
