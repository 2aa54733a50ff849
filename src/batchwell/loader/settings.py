"""A loader's options as they stand when a pass begins, and the checks on those that torch does not have."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch.utils.data import IterableDataset

from batchwell.device import cuda
from batchwell.loader.ranks import resolve_shard
from batchwell.memory.limits import local_ranks, usable_cores

OUR_OPTIONS = {
    "seed": None,
    "shard": False,
    "tail": "pad",
    "on_error": "raise",
    "max_errors": 100,
    "retries": 2,
    "sample_timeout": None,
    "sizes": None,
    "batch_budget": None,
    "budget_measure": "sum",
    "equal_epochs": None,
    "max_memory": None,
    "device": None,
    "batch_transform": None,
    "transform_on": "cpu",
}
FIXED_OPTIONS = ("seed", "shard", "tail", "sizes", "batch_budget", "budget_measure", "equal_epochs")
_MOST_AUTOMATIC_WORKERS = 32  # beyond this, memory and start-up time cost more than the workers bring


@dataclass(frozen=True, slots=True)
class Settings:
    """A copy, so that an iterator need not keep its loader alive. Named as the loader's attributes are."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Any
    multiprocessing_context: Any
    generator: Any
    batch_transform: Any
    device: Any
    batch_size: int | None
    drop_last: bool
    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool
    in_order: bool
    timeout: float
    on_error: str
    max_errors: int | None
    retries: int
    sample_timeout: float | None
    max_memory: int | None
    transform_on: str

    @classmethod
    def of(cls, loader: Any) -> Settings:
        options = loader._options
        names = (each.name for each in fields(cls))
        settings = cls(*(options[name] if name in options else getattr(loader, name) for name in names))
        # torch raises these two at iter() as well, and with this type.
        if settings.timeout and not settings.num_workers:
            raise AssertionError("timeout needs num_workers > 0")
        if settings.num_workers and settings.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        return settings

    def plain(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)[7:]}
        return {name: value.item() if hasattr(value, "item") else value for name, value in values.items()}


def resolve_workers(num_workers: Any, dataset: Any) -> Any:
    if not isinstance(num_workers, str):
        return num_workers
    if num_workers != "auto":
        raise ValueError(f'num_workers must be a number or "auto", not {num_workers!r}')
    if isinstance(dataset, IterableDataset):
        raise ValueError(
            'num_workers="auto" cannot be used with an IterableDataset: its stream depends on the count'
        )
    return min(max(usable_cores() // local_ranks(), 1), _MOST_AUTOMATIC_WORKERS)


def check_options(dataset: Any, options: dict[str, Any]) -> None:
    def demand(name: str, holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {what}, not {options[name]!r}")

    def is_number(name: str, kind: type, least: float, optional: bool = True) -> bool:
        value = options[name]
        if value is None:
            return optional
        return isinstance(value, kind) and not isinstance(value, bool) and least <= value < math.inf  # type: ignore[operator]

    demand("seed", is_number("seed", numbers.Integral, -math.inf), "an int or None")
    demand("tail", options["tail"] in ("pad", "exact"), '"pad" or "exact"')
    demand("on_error", options["on_error"] in ("raise", "skip", "replace"), '"raise", "skip" or "replace"')
    demand("equal_epochs", options["equal_epochs"] in (None, True, False), "True, False or None")
    demand("max_errors", is_number("max_errors", numbers.Integral, 0), "an int from 0 up, or None")
    demand("retries", is_number("retries", numbers.Integral, 0, optional=False), "an int from 0 up")
    demand("sample_timeout", is_number("sample_timeout", numbers.Real, 1e-9), "a positive number of seconds")
    demand("max_memory", is_number("max_memory", numbers.Real, 1), "a positive number of bytes")
    transform = options["batch_transform"]
    demand("batch_transform", transform is None or callable(transform), "callable")
    demand("transform_on", options["transform_on"] in ("cpu", "gpu", "auto"), '"cpu", "gpu" or "auto"')
    if options["transform_on"] == "gpu" and not cuda.is_available():
        raise RuntimeError(
            'transform_on="gpu" needs a CUDA device, and torch finds none. With transform_on="auto", '
            "pictures are made on the CPU where there is no GPU."
        )
    resolve_shard(options["shard"])
    if options["device"] is not None:
        torch.device(options["device"])
    if (options["sizes"] is None) != (options["batch_budget"] is None):
        raise ValueError("sizes and batch_budget must be given together")
    if isinstance(dataset, IterableDataset):
        for name in ("shard", "on_error", "batch_budget"):
            if options[name] is not None and options[name] != OUR_OPTIONS[name]:
                raise ValueError(f"{name} needs a map-style dataset: an IterableDataset has no positions")
