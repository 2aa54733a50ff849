"""`Settings`: all of a loader's arguments as they stand when a pass begins."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from batchwell.loader.options import Options
from batchwell.memory.limits import cores_of_rank
from batchwell.order import own_state
from batchwell.order.order import Order

_MOST_AUTOMATIC_WORKERS = 32  # beyond this, memory and start-up time cost more than the workers bring
_REPORTED = (
    "batch_size",
    "drop_last",
    "num_workers",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory",
    "in_order",
    "timeout",
)
_REPORTED_OPTIONS = ("on_error", "max_errors", "retries", "sample_timeout", "max_memory", "transform_on")
TORCH_ATTRIBUTES = (
    "dataset",
    "collate_fn",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    *_REPORTED,
)


@dataclass(frozen=True, slots=True)
class Settings:
    """A copy, so that a pass sees no change halfway and need not keep its loader alive."""

    options: Options
    order: Order | None
    """None for a stream."""
    is_batched: bool
    stream_length: int | None
    """What a stream gave as its length, if it was asked."""
    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    generator: torch.Generator | None
    batch_size: int | None
    drop_last: bool
    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool
    in_order: bool
    timeout: float

    @property
    def seed(self) -> int | None:
        return self.options.effective_seed

    @property
    def prefetch(self) -> int:
        """Batches for each worker."""
        return self.prefetch_factor or 2

    @property
    def snapshot_every(self) -> int:
        """In batches of one worker; 0 for never."""
        return math.ceil((self.options.snapshot_every_n_steps or 0) / max(self.num_workers, 1))

    @property
    def tracks_copies(self) -> bool:
        """Whether each worker's copy of a map-style dataset has a state of its own that is kept track of."""
        if self.order is None or not self.num_workers or not self.snapshot_every:
            return False
        return own_state.is_stateful(self.dataset)

    def check(self) -> None:
        """torch raises these two at `iter()` as well, and with this type."""
        if self.timeout and not self.num_workers:
            raise AssertionError("timeout needs num_workers > 0")
        if self.num_workers and self.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0")

    def for_report(self) -> dict[str, Any]:
        """The plain values that a failure report holds."""
        values = {name: getattr(self, name) for name in (*_REPORTED, "seed")}
        values |= {name: getattr(self.options, name) for name in _REPORTED_OPTIONS}
        return {name: value.item() if hasattr(value, "item") else value for name, value in values.items()}


def resolve_workers(num_workers: Any, dataset: Any) -> Any:
    """A number for "auto". torch checks all else."""
    if not isinstance(num_workers, str):
        return num_workers
    if num_workers != "auto":
        raise ValueError(f'num_workers must be a number or "auto", not {num_workers!r}')
    if isinstance(dataset, IterableDataset):
        raise ValueError(
            'num_workers="auto" cannot be used with an IterableDataset: its stream depends on the count'
        )
    return min(cores_of_rank(), _MOST_AUTOMATIC_WORKERS)
