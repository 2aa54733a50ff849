"""`Options`: the arguments that batchwell's loader has and torch's has not."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch.utils.data import IterableDataset

from batchwell.device import cuda
from batchwell.memory.sizes import parse_size
from batchwell.order.ranks import ShardOption, resolve_shard
from batchwell.workers.processes.status import MOST_THREADS

RetryOn = type[Exception] | Collection[type[Exception]]


@dataclass(frozen=True, slots=True, eq=False)
class Options:
    """Each is described at `DataLoader`."""

    seed: int | None = None
    shard: ShardOption = False
    tail: str = "pad"
    on_error: str = "raise"
    max_errors: int | None = 100
    retries: int = 2
    sample_timeout: float | None = None
    sizes: Any = None
    batch_budget: float | Mapping[str, float] | None = None
    budget_measure: str | Mapping[str, str] = "sum"
    equal_epochs: bool | None = None
    max_memory: int | None = None
    device: torch.device | str | int | None = None
    batch_transform: Callable[[Any], Any] | None = None
    transform_on: str = "cpu"
    snapshot_every_n_steps: int | None = 1
    max_replay: int | None = None
    trust_stream_state: bool = False
    threads: int = 1
    retry_on: RetryOn = ()
    prefetch_epochs: bool = False
    shuffle_window: int | str | None = None
    repeats: int = 1
    shuffles_blocks: bool = False
    """Whether `shuffle` was "blocks". That argument is torch's, so it is not among `NAMES`."""

    @property
    def effective_seed(self) -> int | None:
        """Sharding, budgets, blocks and repeats need a seed, and use 0 if none is given."""
        if self.seed is not None:
            return int(self.seed)
        if self.shard or self.sizes is not None or self.shuffles_blocks or self.repeats > 1:
            return 0
        return None

    @property
    def passing_errors(self) -> tuple[type[Exception], ...]:
        """`retry_on` as `except` takes it."""
        if isinstance(self.retry_on, type):
            return (self.retry_on,)
        return tuple(self.retry_on)

    def as_keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in NAMES}

    def changed(self, dataset: Any, **changes: Any) -> Options:
        """A checked copy with these changes."""
        options = replace(self, **changes)
        options.check(dataset)
        return options

    def check(self, dataset: Any) -> None:
        """Raises with the name of the first option that is wrong."""
        for name, (is_allowed, what) in _RULES.items():
            if not is_allowed(getattr(self, name)):
                raise ValueError(f"{name} must be {what}, not {getattr(self, name)!r}")
        if self.transform_on == "gpu" and not cuda.is_available():
            raise RuntimeError(
                'transform_on="gpu" needs a CUDA device, and torch finds none. With transform_on="auto", '
                "pictures are made on the CPU where there is no GPU."
            )
        resolve_shard(self.shard)
        if self.device is not None:
            torch.device(self.device)
        if (self.sizes is None) != (self.batch_budget is None):
            raise ValueError("sizes and batch_budget must be given together")
        if self.shuffle_window is not None and not self.shuffles_blocks:
            raise ValueError('shuffle_window needs shuffle="blocks"')
        if self.shuffles_blocks and self.sizes is not None:
            raise ValueError('shuffle="blocks" cannot go with batch_budget: use shuffle=True')
        if self.repeats > 1 and self.sizes is not None:
            raise ValueError("repeats cannot go with batch_budget, which rearranges the samples")
        if self.repeats > 1 and self.shuffles_blocks:
            raise ValueError('repeats go to different ranks, but under shuffle="blocks" a block goes to one')
        if isinstance(dataset, IterableDataset):
            self._check_for_stream()

    def _check_for_stream(self) -> None:
        needs_positions = {
            'shuffle="blocks"': self.shuffles_blocks,
            "shard": self.shard not in (None, False),
            "batch_budget": self.batch_budget is not None,
            "repeats": self.repeats > 1,
        }
        for name, is_used in needs_positions.items():
            if is_used:
                raise ValueError(f"{name} needs a map-style dataset: an IterableDataset has no positions")
        if self.retry_on:
            raise ValueError("retry_on needs a map-style dataset: a stream gives each sample once")


NAMES = tuple(each.name for each in fields(Options) if each.name != "shuffles_blocks")
DEFAULTS = Options()
FIXED = frozenset(
    {"seed", "shard", "tail", "sizes", "batch_budget", "budget_measure", "equal_epochs"}
    | {"shuffle_window", "repeats"}
)
"""These make the order, so they cannot change in a loader's life."""

_Test = Callable[[Any], bool]


def _number(kind: Any, least: float, beyond: float = math.inf) -> _Test:
    return lambda value: isinstance(value, kind) and not isinstance(value, bool) and least <= value < beyond


def _optional(test: _Test) -> _Test:
    return lambda value: value is None or test(value)


def _one_of(*choices: Any) -> _Test:
    return lambda value: value in choices


def _are_exception_types(value: Any) -> bool:
    kinds = value if isinstance(value, tuple | list | set | frozenset) else [value]
    return all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds)


_COUNT_OR_NONE = _optional(_number(numbers.Integral, 0)), "an int from 0 up, or None"
_RULES: dict[str, tuple[_Test, str]] = {
    "seed": (_optional(_number(numbers.Integral, -math.inf)), "an int or None"),
    "tail": (_one_of("pad", "exact"), '"pad" or "exact"'),
    "on_error": (_one_of("raise", "skip", "replace"), '"raise", "skip" or "replace"'),
    "equal_epochs": (_one_of(None, True, False), "True, False or None"),
    "max_errors": _COUNT_OR_NONE,
    "retries": (_number(numbers.Integral, 0), "an int from 0 up"),
    "sample_timeout": (_optional(_number(numbers.Real, 1e-9)), "a positive number of seconds"),
    "max_memory": (_optional(_number(numbers.Real, 1)), "a positive number of bytes"),
    "shuffle_window": (_optional(lambda size: bool(parse_size(size))), 'bytes, or a size such as "4G"'),
    "repeats": (_number(numbers.Integral, 1, 1 << 31), "an int from 1 up"),
    "batch_transform": (_optional(callable), "callable"),
    "transform_on": (_one_of("cpu", "gpu", "auto"), '"cpu", "gpu" or "auto"'),
    "snapshot_every_n_steps": _COUNT_OR_NONE,
    "max_replay": _COUNT_OR_NONE,
    "trust_stream_state": (_one_of(True, False), "True or False"),
    "threads": (_number(numbers.Integral, 1, MOST_THREADS + 1), f"an int from 1 to {MOST_THREADS}"),
    "retry_on": (_are_exception_types, "a subclass of Exception, or a tuple of such"),
    "prefetch_epochs": (_one_of(True, False), "True or False"),
}
