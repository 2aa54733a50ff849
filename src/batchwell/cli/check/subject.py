"""The dataset that `batchwell check` examines, and the ways to read it."""

from __future__ import annotations

import itertools
import multiprocessing
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.utils import data

import batchwell
from batchwell.cli.factory import BadTarget

_BATCH_SIZE = 8  # for a bare dataset


@dataclass(frozen=True)
class Subject:
    """A dataset, with the arguments by which the user loads it."""

    dataset: Any
    arguments: dict[str, Any]
    """How the user's loader batches, in terms that torch's loader takes too."""
    tolerance: dict[str, Any]
    """What the user's loader does about bad samples, in terms that only ours takes."""
    start_method: str
    seconds: float
    timeout: float

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset)

    @property
    def may_need_a_worker(self) -> bool:
        return self.is_stream or self.arguments["worker_init_fn"] is not None

    def loader(self, workers: int, **changes: Any) -> batchwell.DataLoader[Any]:
        """A loader of it with so many workers."""
        patience = {"sample_timeout": self.timeout, "retries": 0} if workers else {}
        options = {**self.arguments, **self.tolerance, **patience, "seed": 0, **changes}
        return batchwell.DataLoader(self.dataset, num_workers=workers, **options)

    def read_here(self, batches: int) -> None:
        """Read in this process, for a probe to watch, unless the dataset works only in a worker."""
        try:
            for _ in itertools.islice(self.loader(0), batches):
                pass
        except Exception:
            if not self.may_need_a_worker:
                raise

    def read_one_sample(self) -> None:
        """In this process. That puts a dataset which counts its calls out of step with the batches."""
        changes: dict[str, Any] = {"collate_fn": lambda samples: 0}
        if "batch_sampler" in self.arguments:
            changes["batch_sampler"] = [list(batch)[:1] for batch in self.arguments["batch_sampler"]]
        elif self.arguments["batch_size"] is not None:
            changes["batch_size"] = 1
        next(iter(self.loader(0, **changes)), None)

    def with_fixed_order(self, batches: int) -> Subject:
        """The same first batches on every pass, whatever state the user's sampler keeps."""
        samplers = self.arguments.keys() & {"sampler", "batch_sampler"}
        drawn = {name: list(itertools.islice(self.arguments[name], batches)) for name in samplers}
        return replace(self, arguments=self.arguments | drawn)

    def rate_of(self, loader: Iterable[Any], least: int = 2) -> float:
        """Batches per second after the first."""
        batches = epochs(loader)
        next(batches)
        start = time.perf_counter()
        made = sum(1 for _ in self.for_a_while(batches, least))
        return made / (time.perf_counter() - start)

    def for_a_while(self, batches: Iterable[Any], least: int = 2) -> Iterator[Any]:
        deadline = time.monotonic() + self.seconds
        for count, batch in enumerate(batches, 1):
            yield batch
            if count >= least and time.monotonic() > deadline:
                return


def subject_of(made: Any, target: str, seconds: float, timeout: float) -> Subject:
    """`made` is the dataset or loader that the factory `target` gave."""
    method = multiprocessing.get_start_method()
    tolerance: dict[str, Any] = {}
    if isinstance(made, data.DataLoader):
        dataset = made.dataset
        method = made.multiprocessing_context.get_start_method() if made.multiprocessing_context else method
        arguments: dict[str, Any] = {"collate_fn": made.collate_fn, "worker_init_fn": made.worker_init_fn}
        if isinstance(dataset, data.IterableDataset):
            arguments.update(batch_size=made.batch_size, drop_last=made.drop_last)
        elif made.batch_sampler is None:
            arguments.update(batch_size=None, sampler=made.sampler)
        else:
            arguments.update(batch_sampler=made.batch_sampler)
        if isinstance(made, batchwell.DataLoader):
            tolerance = {name: getattr(made._options, name) for name in ("on_error", "max_errors")}
    elif isinstance(made, data.IterableDataset):
        dataset, arguments = made, {"batch_size": _BATCH_SIZE, "worker_init_fn": None}
    elif hasattr(made, "__getitem__") and hasattr(made, "__len__"):
        dataset, arguments = (
            made,
            {"batch_size": _BATCH_SIZE, "worker_init_fn": None, "shuffle": len(made) > 0},
        )
    else:
        raise BadTarget(f"{target} gave a {type(made).__name__}, not a dataset with a length or an iterable")
    return Subject(dataset, arguments, tolerance, method, seconds, timeout)


def epochs(loader: Iterable[Any]) -> Iterator[Any]:
    """Pass after pass, until one is empty: some streams can be read only once."""
    is_spent = False
    while not is_spent:
        is_spent = True
        for batch in loader:
            is_spent = False
            yield batch
