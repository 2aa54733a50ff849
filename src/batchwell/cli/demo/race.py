"""Timing batchwell's loader beside torch's."""

from __future__ import annotations

import itertools
import time
import warnings
from typing import Any, NamedTuple

from torch.utils import data

import batchwell


class Entrant(NamedTuple):
    """A dataset, and the numbers of workers to try it with."""

    name: str
    dataset: Any
    workers: tuple[int, ...]
    batch_size: int = 32


def race(title: str, ours: Entrant, theirs: Entrant, seconds: float) -> None:
    """Print each one's rates, and the ratio of the best."""
    print(f"\n{title}, shuffled:")
    our_rate = _best_rate(batchwell.DataLoader, ours, seconds)
    their_rate = _best_rate(data.DataLoader, theirs, seconds)
    print(f"  batchwell is {our_rate / their_rate:.1f} times as fast, each at its best")


def _best_rate(loader_class: type, entrant: Entrant, seconds: float) -> float:
    rates = []
    for workers in entrant.workers:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
            loader = loader_class(
                entrant.dataset, entrant.batch_size, True, num_workers=workers, persistent_workers=workers > 0
            )
            rates.append(_rate(loader, seconds))
        del loader  # its workers must not run beside the next one's
        print(f"  {entrant.name:20} {workers:2} workers {rates[-1]:10,.0f} samples/s", flush=True)
    return max(rates)


def _rate(loader: data.DataLoader[Any], seconds: float) -> float:
    """Samples per second. Workers deliver in waves, so the clock starts and stops between two."""
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    wave = max(loader.num_workers, 1)

    def samples_of_a_wave() -> int:
        return sum(len(labels) for _, labels in itertools.islice(batches, wave))

    samples_of_a_wave()
    start, samples = time.perf_counter(), 0
    while not samples or time.perf_counter() - start < seconds:
        samples += samples_of_a_wave()
    return samples / (time.perf_counter() - start)
