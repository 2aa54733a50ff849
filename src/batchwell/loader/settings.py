"""`Settings`: all of a loader's arguments as they stand when a pass begins."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import IterableDataset

from batchwell.loader.options import Options
from batchwell.memory.limits import cores_of_rank
from batchwell.order import own_state
from batchwell.order.order import Order
from batchwell.workers.processes.status import MOST_THREADS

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


class _UnchosenPrefetch(int):
    """Frameworks copy a loader through its attributes, so the value itself must tell that nobody chose it."""

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


UNCHOSEN_PREFETCH = _UnchosenPrefetch(2)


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
    thread_workers: int = 0
    """How many workers were asked for, where the context makes threads of them. `num_workers` is then 0."""

    @property
    def seed(self) -> int | None:
        return self.options.effective_seed

    @property
    def prefetch(self) -> int:
        """Batches for each worker."""
        return self.prefetch_factor or 2

    @property
    def is_prefetch_chosen(self) -> bool:
        """Whether the user has set `prefetch_factor`."""
        return self.prefetch_factor is not None and self.prefetch_factor is not UNCHOSEN_PREFETCH

    @property
    def may_widen_window(self) -> bool:
        """The loop may steer a sampler of the user's, so it matters how far ahead that is drawn."""
        return self.order is not None and self.order.is_fixed and not self.is_prefetch_chosen

    @property
    def threads(self) -> int:
        """That read samples in each process."""
        return min(int(self.options.threads) * max(self.thread_workers, 1), MOST_THREADS)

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

    def with_thread_workers_settled(self) -> Settings:
        """A context may make threads in place of processes, as MONAI's does. Ours then take their places."""
        process_class = getattr(self.multiprocessing_context, "Process", None)
        if not (isinstance(process_class, type) and issubclass(process_class, threading.Thread)):
            return self
        is_read_in_sequence = self.order is None or own_state.is_stateful(self.dataset)
        thread_workers = 0 if is_read_in_sequence else self.num_workers
        return replace(self, num_workers=0, timeout=0, thread_workers=thread_workers)

    def check_options(self) -> None:
        """Raises if one of ours does not go with the other arguments."""
        if self.options.threads > 1 and (obstacle := self.obstacle_to_threads()):
            raise ValueError(obstacle)
        if self.options.prefetch_epochs and (lacking := self.lacking_to_prefetch_epochs()):
            raise ValueError(f"prefetch_epochs needs {lacking}")

    def check(self) -> None:
        """Before a pass. torch raises the last two at `iter()` as well, and with this type."""
        self.check_options()
        if self.timeout and not self.num_workers:
            raise AssertionError("timeout needs num_workers > 0")
        if self.num_workers and self.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0")

    def for_report(self) -> dict[str, Any]:
        """The plain values that a failure report holds."""
        values = {name: getattr(self, name) for name in (*_REPORTED, "seed")}
        values |= {name: getattr(self.options, name) for name in _REPORTED_OPTIONS}
        return {name: value.item() if hasattr(value, "item") else value for name, value in values.items()}

    def obstacle_to_threads(self) -> str | None:
        """Why samples cannot be read at once, if they cannot."""
        if self.order is None:
            return "threads needs a map-style dataset: a stream gives one sample after another"
        if self.snapshot_every and own_state.is_stateful(self.dataset):
            return (
                f"{type(self.dataset).__name__} has a state_dict(), and with threads= no moment lies between "
                "two batches at which to take it. Pass snapshot_every_n_steps=None if its samples do not "
                "depend on that state."
            )
        return None

    def lacking_to_prefetch_epochs(self) -> str | None:
        """The first thing that `prefetch_epochs` needs and does not have."""
        if self.order is None:
            return "a map-style dataset"
        if self.seed is None:
            return "seed=, or the next epoch's order is not known before it begins"
        if self.order.sampler is not None:
            return "batchwell's own order: use shuffle= and shard= in place of a sampler"
        if not (self.persistent_workers and self.num_workers):
            return "worker processes and persistent_workers=True"
        if self.tracks_copies:
            return "a dataset without state_dict(), as that state would run ahead"
        return None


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
