"""`Mix`: batches from several loaders, chosen at random by weight, the same way on every rank."""

from __future__ import annotations

import bisect
import itertools
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from batchwell.base.errors import warn
from batchwell.base.scope import derive_seed
from batchwell.loader import state
from batchwell.loader.dataloader import DataLoader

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

    def __init__(
        self,
        loaders: Mapping[str, DataLoader[Any]],
        weights: Mapping[str, float] | None = None,
        seed: int = 0,
        repeat: int = 1,
        steps: int | None = None,
    ) -> None:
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
        end = math.inf if self.steps is None else (self.step // self.steps + 1) * self.steps
        for name in self._names:  # so that all prefetch from the start, in an order that is always the same
            if name not in self._iterators:
                self._iterators[name] = iter(self.loaders[name])
        while self.step < end:
            draw = derive_seed(self.seed, "mix", self.step // self.repeat) >> 75
            name = self._names[
                min(bisect.bisect(self._bounds, draw / 2**53 * self._bounds[-1]), len(self._names) - 1)
            ]
            yield name, self._take(name)

    def __len__(self) -> int:
        if self.steps is None:
            raise TypeError("this Mix is endless; give it steps= for a length")
        return self.steps

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        loaders = {name: loader.state_dict() for name, loader in self.loaders.items()}
        return {
            "format": FORMAT,
            "version": VERSION,
            "seed": int(self.seed),
            "step": self.step,
            "loaders": loaders,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Weights may have changed since. If any loader refuses its part, nothing is changed."""
        try:
            state.check_format(saved, FORMAT, VERSION)
            step, parts = state.whole_number(saved.get("step")), saved.get("loaders")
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
                loader.load_state_dict(parts[name])
            except ValueError as error:
                for other, earlier in before.items():
                    self.loaders[other].load_state_dict(earlier)
                raise ValueError(f"Loader {name!r}: {error}") from None
        for loader in self.loaders.values():
            if loader.next_epoch and not loader.state_dict()["step"]:
                loader.set_epoch(loader.next_epoch)  # as when it rolls over
        self.step = step

    def close(self) -> None:
        """Stop all workers. A later pass goes on from the same place."""
        for name in list(self._iterators):
            saved = self.loaders[name].state_dict()
            self.loaders[name].close()
            del self._iterators[name]
            if saved["identity"]["order"] != "iterable":
                self.loaders[name].load_state_dict(saved)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _take(self, name: str) -> Any:
        loader = self.loaders[name]
        for _ in range(3):  # the rest of a resumed epoch may be empty; a whole one may not
            if name not in self._iterators:
                self._iterators[name] = iter(loader)
            for batch in self._iterators[name]:
                self.step += 1
                return batch
            del self._iterators[name]
            loader.set_epoch(loader.next_epoch)  # reaches a user's sampler too
        raise ValueError(f"loader {name!r} of this Mix gives no batches")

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
            identity = loader.state_dict()["identity"]
            stream = (id(loader.dataset), *identity.values())
            is_fixed = identity["seed"] is not None or "Sequential" in identity["order"]
            if is_fixed and streams.setdefault(stream, name) != name:
                warn(
                    f"Loaders {streams[stream]!r} and {name!r} give the same samples in the same order. "
                    "Shuffle them with different seeds."
                )
        if not any(self.weights.values()):
            raise ValueError("at least one weight of a Mix must be above 0")


def _is_empty(loader: DataLoader[Any]) -> bool:
    try:
        return len(loader) == 0
    except TypeError:
        return False
