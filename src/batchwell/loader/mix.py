"""`Mix`: batches from several loaders, chosen at random by weight, the same way on every rank."""

from __future__ import annotations

import bisect
import itertools
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from batchwell.base.errors import warn
from batchwell.base.scope import derive_seed
from batchwell.loader import saved_state
from batchwell.loader.dataloader import DataLoader
from batchwell.progress import plain, state

if TYPE_CHECKING:
    from typing_extensions import Self

FORMAT, VERSION = "batchwell-mix", 1


class Mix:
    """Yields (name, batch). Each loader rolls into its next epoch by itself.

    Args:
        loaders: batchwell loaders by name.
        weights: how often each is chosen, relative to the others. Default: equally often.
        seed: the names are a function of this and the step alone, so all ranks agree without talking.
        repeat: how many steps a chosen name is held for, as for gradient accumulation.
        steps: the length of one pass; None for endless. The next pass goes on where the last one stopped.
    """

    __module__ = "batchwell"
    _recent_names: tuple[str, ...] = ()
    """Of the last two batches, newest first."""

    def __init__(
        self,
        loaders: Mapping[str, DataLoader[Any]],
        weights: Mapping[str, float] | None = None,
        seed: int = 0,
        repeat: int = 1,
        steps: int | None = None,
    ) -> None:
        if isinstance(loaders, list | tuple) and any(isinstance(each, DataLoader) for each in loaders):
            raise TypeError('Mix takes its loaders by name, as in {"text": loader}')
        self.loaders = dict(loaders)
        self.weights = dict.fromkeys(self.loaders, 1.0) if weights is None else dict(weights)
        self.seed, self.repeat, self.steps = seed, repeat, steps
        self.step = 0
        """How many batches have been delivered, over all passes."""
        self._check()
        self._names = sorted((name for name in self.loaders if self.weights[name]), key=str)
        self._bounds = list(itertools.accumulate(float(self.weights[name]) for name in self._names))
        self._iterators: dict[str, Iterator[Any]] = {}

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return _MixPass(self)

    def __len__(self) -> int:
        if self.steps is None:
            raise TypeError("this Mix is endless; give it steps= for a length")
        return self.steps

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """The step, and the state of each loader."""
        return self._state_before(0)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Weights may have changed since. If any loader refuses its part, nothing is changed."""
        try:
            state.check_format(saved, FORMAT, VERSION)
            step, parts = plain.whole_number(saved.get("step")), saved.get("loaders")
            if saved.get("seed") != self.seed:
                raise ValueError(f"the state has seed {saved.get('seed')!r}, but this Mix has {self.seed}")
            if not isinstance(parts, Mapping) or set(parts) != set(self.loaders):
                names = list(parts) if isinstance(parts, Mapping) else parts
                raise ValueError(
                    f"the state is for the loaders {names!r}, but this Mix has {list(self.loaders)}"
                )
        except ValueError as error:
            raise ValueError(f"Cannot resume: {error}.") from None
        before = {name: loader.state_dict() for name, loader in self.loaders.items()}
        self._iterators.clear()
        for name, loader in self.loaders.items():
            try:
                _load(loader, parts[name])
            except ValueError as error:
                for other, earlier in before.items():
                    self.loaders[other].load_state_dict(earlier)
                raise ValueError(f"Loader {name!r}: {error}") from None
        self.step, self._recent_names = step, ()

    def close(self) -> None:
        """Stop all workers. A later pass goes on from the same place."""
        for name in list(self._iterators):
            loader = self.loaders[name]
            if isinstance(loader.dataset, IterableDataset) and not loader.num_workers:
                continue  # it has nothing to stop, and would have to find its place again
            saved = loader.state_dict()
            loader.close()
            del self._iterators[name]
            _load(loader, saved)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _state_before(self, steps: int) -> dict[str, Any]:
        """The state as it was before the last `steps` batches, which a framework has fetched but not used."""
        unused = self._recent_names[:steps]
        loaders = {
            name: loader._state_before(unused.count(name)) if name in unused else loader.state_dict()
            for name, loader in self.loaders.items()
        }
        step = self.step - len(unused)
        return {
            "format": FORMAT,
            "version": VERSION,
            "seed": int(self.seed),
            "step": step,
            "loaders": loaders,
        }

    def _start_loaders(self) -> None:
        """So that all prefetch from the start, in an order that is always the same."""
        for name in self._names:
            if name not in self._iterators:
                self._iterators[name] = iter(self.loaders[name])

    def _name_at(self, step: int) -> str:
        draw = derive_seed(self.seed, "mix", step // self.repeat) >> 75
        chosen = bisect.bisect(self._bounds, draw / 2**53 * self._bounds[-1])
        return self._names[min(chosen, len(self._names) - 1)]

    def _check(self) -> None:
        if not self.loaders:
            raise ValueError("a Mix needs at least one loader")
        if set(self.weights) != set(self.loaders):
            raise ValueError(f"weights names {list(self.weights)}, but the loaders are {list(self.loaders)}")
        for what, value in (("repeat", self.repeat), ("steps", 1 if self.steps is None else self.steps)):
            if not isinstance(value, numbers.Integral) or value < 1:
                raise ValueError(f"{what} must be a positive int, not {value!r}")
        if not isinstance(self.seed, numbers.Integral):
            raise ValueError(f"seed must be an int, not {self.seed!r}")
        streams: dict[Any, str] = {}
        for name, loader in self.loaders.items():
            weight = self.weights[name]
            if not isinstance(loader, DataLoader):
                raise TypeError(
                    f"loader {name!r} is a {type(loader).__qualname__}, not a batchwell.DataLoader"
                )
            if not isinstance(weight, numbers.Real) or not 0 <= weight < math.inf:
                raise ValueError(f"the weight of {name!r} must be a finite number from 0 up, not {weight!r}")
            if weight and _is_empty(loader):
                raise ValueError(f"loader {name!r} of this Mix is empty")
            if sum(other is loader for other in self.loaders.values()) > 1:
                raise ValueError(f"loader {name!r} is in this Mix twice; make a loader for each name")
            identity = saved_state.identity_of(loader._current_settings())
            stream = (id(loader.dataset), *identity.values())
            is_fixed = identity["seed"] is not None or "Sequential" in identity["order"]
            if is_fixed and streams.setdefault(stream, name) != name:
                warn(
                    f"Loaders {streams[stream]!r} and {name!r} give the same samples in the same order. "
                    "Shuffle them with different seeds."
                )
        if not any(self.weights.values()):
            raise ValueError("at least one weight of a Mix must be above 0")


class _MixPass(Iterator[tuple[str, Any]]):
    """Not a generator, which any exception would end for good."""

    def __init__(self, mix: Mix) -> None:
        self._mix = mix
        self._end: float | None = None

    def __next__(self) -> tuple[str, Any]:
        mix = self._mix
        if self._end is None:
            mix._start_loaders()
            self._end = math.inf if mix.steps is None else (mix.step // mix.steps + 1) * mix.steps
        if mix.step >= self._end:
            raise StopIteration
        name = mix._name_at(mix.step)
        loader, recent_names = mix.loaders[name], (name, *mix._recent_names[:1])
        for _ in range(3):  # the rest of a resumed epoch may be empty; a whole one may not
            if name not in mix._iterators:
                mix._iterators[name] = iter(loader)
            # Ctrl-C may be raised after any call, so none lies between the batch and the return.
            for batch in mix._iterators[name]:
                mix.step, mix._recent_names = mix.step + 1, recent_names
                return name, batch
            loader.set_epoch(loader.next_epoch)  # reaches a user's sampler too
            del mix._iterators[name]
        raise ValueError(f"loader {name!r} of this Mix gives no batches")


def _load(loader: DataLoader[Any], saved: Mapping[str, Any]) -> None:
    loader.load_state_dict(saved)
    if loader.next_epoch and not loader._progress.upcoming.step:
        loader.set_epoch(loader.next_epoch)  # as when it rolls over


def _is_empty(loader: DataLoader[Any]) -> bool:
    try:
        return len(loader) == 0
    except TypeError:
        return False
