"""The statistics that `batchwell run` prints at the end."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from typing import Any, NamedTuple

from batchwell import DataLoader
from batchwell.loader.stats import Tally

_MOST_SHOWN = 10


class _Use(NamedTuple):
    """What tells apart the loaders that a script makes for different jobs."""

    batches: int
    samples: int
    dataset: str
    workers: int


class RunSummary:
    """Keeps each loader's totals, but not the loader, which must end its workers when it is dropped."""

    def __init__(self) -> None:
        self._made: list[tuple[str, int, Tally]] = []

    def note(self, loader: DataLoader[Any]) -> None:
        """Count this loader in."""
        self._made.append((type(loader.dataset).__name__, loader.num_workers, loader._tally))

    def print(self) -> None:
        """The busiest first. Many scripts make a new loader for each evaluation, and one speaks for those."""
        alike: defaultdict[_Use, list[Tally]] = defaultdict(list)
        for dataset, workers, tally in self._made:
            if tally.batches:
                alike[_Use(tally.batches, tally.samples, dataset, workers)].append(tally)
        uses = sorted(alike, key=lambda use: -use.batches * len(alike[use]))
        for use in uses[:_MOST_SHOWN]:
            _print_worst_of(alike[use], use)
        if left_out := sum(len(alike[use]) for use in uses[_MOST_SHOWN:]):
            print(f"\nbatchwell: and {left_out} more loaders{_on_rank()}", file=sys.stderr)


def _print_worst_of(tallies: list[Tally], use: _Use) -> None:
    worst = max(tallies, key=lambda tally: (len(tally.errors), tally.restarts, tally.wait))
    title = f"loader of {use.dataset}{_on_rank()}"
    if len(tallies) > 1:
        title += f", the worst of {len(tallies)} alike"
    print(f"\nbatchwell, {title}:\n{worst.summary(None, use.workers)}", file=sys.stderr)


def _on_rank() -> str:
    if "RANK" not in os.environ:
        return ""
    return f" on rank {os.environ['RANK']}"
