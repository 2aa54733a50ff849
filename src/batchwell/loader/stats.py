"""Where a loader's time goes, and what went wrong on the way."""

from __future__ import annotations

import heapq
from collections import deque
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from batchwell.base.offload import PictureCounts
from batchwell.base.wrappers import sample_name
from batchwell.loader.advice import Setup, advice_for
from batchwell.storage.meter import StorageCounts
from batchwell.workers.task import Result

_SLOWEST_KEPT = 5
_ERRORS_KEPT = 100_000
_NO_PICTURES = PictureCounts()
_PLAIN_SETUP = Setup()
_NO_STORAGE = StorageCounts()


class SampleError(NamedTuple):
    """A sample that was skipped or replaced. `kind` is "exception", "crash" or "hang"."""

    index: Any
    name: str | None
    kind: str
    message: str
    epoch: int


class SlowSample(NamedTuple):
    """A sample that took long to read."""

    index: Any
    name: str | None
    seconds: float


@dataclass(frozen=True)
class Stats:
    """Totals since the loader was made. The four stages are summed over all workers."""

    batches: int
    samples: int
    wait_seconds: float
    """How long the training loop waited in `next`."""
    loop_seconds: float
    """How long it spent between batches, on its own work."""
    read_seconds: float
    transform_seconds: float
    collate_seconds: float
    handover_seconds: float
    restarts: int
    errors: list[SampleError]
    slowest: list[SlowSample]
    num_workers: int
    worker_memory: dict[int, int]
    """Resident bytes by process id, of the running workers or else of the last ones."""
    pictures: PictureCounts = _NO_PICTURES
    """Results of `augment`'s pipelines: made on the `gpu`, begun by a worker (`mixed`), made on the `cpu`."""
    retries: int = 0
    """Further attempts after an error of `retry_on`."""
    blocked_seconds: float = 0.0
    """The part of reading, transforming and collating that used no processor."""
    straggler_seconds: float = 0.0
    """The part of `wait_seconds` in which some workers had nothing to do."""
    epoch_gap_seconds: float = 0.0
    """The part of `wait_seconds` that went to the first batch of each pass but the first."""
    setup: Setup = _PLAIN_SETUP
    storage: StorageCounts = _NO_STORAGE
    """The traffic to URLs: `requests`, `bytes`, `retries`, `cache_hits` and `wait_seconds`."""

    def __setstate__(self, state: dict[str, Any] | list[Any]) -> None:
        if isinstance(state, list):  # from the first release, which had fewer fields
            state = vars(Stats(*state))
        vars(self).update(state)

    @property
    def wait_fraction(self) -> float:
        """The share of the loop's time that it waited for batches."""
        return self.wait_seconds / ((self.wait_seconds + self.loop_seconds) or 1)

    @property
    def advice(self) -> str:
        """One sentence on what would make training faster."""
        return advice_for(self)

    def as_dict(self, prefix: str = "") -> dict[str, float]:
        """Numbers only, for a logger."""
        names = ["batches", "samples", "restarts", "retries", "wait_fraction"]
        names += [each.name for each in fields(self) if each.name.endswith("_seconds")]
        flat = {name: getattr(self, name) for name in names}
        flat["errors"] = len(self.errors)
        flat["slowest_sample_seconds"] = self.slowest[0].seconds if self.slowest else 0.0
        flat["worker_memory_bytes"] = max(self.worker_memory.values(), default=0)
        flat.update({f"pictures_{way}": count for way, count in self.pictures._asdict().items()})
        flat.update({f"storage_{name}": count for name, count in self.storage._asdict().items()})
        return {prefix + name: value for name, value in flat.items()}

    def __str__(self) -> str:
        lines = [
            f"{self.batches:,} batches, {self.samples:,} samples, {self.num_workers} workers",
            f"waited    {self.wait_seconds:.2f} s, {self.wait_fraction:.0%} of the loop's time",
            "work      " + ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in self.stages().items()),
        ]
        if self.blocked_seconds >= 0.005:
            lines.append(f"blocked   {self.blocked_seconds:.2f} s of that work used no processor")
        if any(self.pictures):
            gpu, mixed, cpu = self.pictures
            lines.append(f"pictures  {gpu:,} on the GPU, {mixed:,} begun by a worker, {cpu:,} on the CPU")
        if any(self.storage):
            requests, size, retries, hits, seconds = self.storage
            lines.append(
                f"storage   {requests:,} requests, {size / 2**20:,.1f} MiB, {retries:,} retries, "
                f"{hits:,} cache hits, waited {seconds:.2f} s"
            )
        if self.slowest:
            slow = (f"{_label(each)} {each.seconds * 1000:,.1f} ms" for each in self.slowest[:3])
            lines.append("slowest   " + ", ".join(slow))
        if self.worker_memory:
            lines.append(
                f"memory    up to {max(self.worker_memory.values()) / 2**20:,.0f} MiB resident per worker"
            )
        lines.append(f"failures  {self.restarts} restarts, {self.retries} retries, {len(self.errors)} errors")
        lines += [f"  {_label(error)}: {error.message.splitlines()[0]}" for error in self.errors[:5]]
        return "\n".join([*lines, self.advice])

    __repr__ = __str__

    def stages(self) -> dict[str, float]:
        """The seconds of each."""
        return {
            "reading": self.read_seconds,
            "transforming": self.transform_seconds,
            "collating": self.collate_seconds,
            "hand-over": self.handover_seconds,
        }


@dataclass(slots=True)
class Tally:
    """The running totals behind `Stats`."""

    batches: int = 0
    samples: int = 0
    wait: float = 0.0
    loop: float = 0.0
    read: float = 0.0
    transform: float = 0.0
    collate: float = 0.0
    handover: float = 0.0
    blocked: float = 0.0
    straggling: float = 0.0
    epoch_gaps: float = 0.0
    restarts: int = 0
    retries: int = 0
    setup: Setup = _PLAIN_SETUP
    storage: StorageCounts = _NO_STORAGE
    pictures: PictureCounts = _NO_PICTURES
    errors: deque[SampleError] = field(default_factory=lambda: deque(maxlen=_ERRORS_KEPT))
    worker_memory: dict[int, int] = field(default_factory=dict)
    _slowest: list[tuple[float, int, Any]] = field(default_factory=list)

    def count_restart(self) -> None:
        self.restarts += 1

    def count_straggling(self, seconds: float) -> None:
        self.straggling += seconds

    def count_batch(self, result: Result, indices: Any) -> None:
        """Add a delivered batch."""
        self.batches += 1
        self.samples += result.samples
        self.read += result.read_seconds
        self.transform += result.transform_seconds
        self.collate += result.collate_seconds
        self.handover += result.pack_seconds
        self.blocked += result.blocked_seconds
        if result.pictures is not None:
            self.pictures = self.pictures.plus(result.pictures)
        if result.slowest is not None and (
            len(self._slowest) < _SLOWEST_KEPT or result.slowest[0] > self._slowest[0][0]
        ):
            self._note_slow(result.slowest[0], list(indices)[result.slowest[1]])

    def summary(self, dataset: Any, num_workers: int) -> Stats:
        """The totals as they stand."""
        slowest = [
            SlowSample(index, sample_name(dataset, index), seconds) for seconds, _, index in self._slowest
        ]
        return Stats(
            self.batches,
            self.samples,
            self.wait,
            self.loop,
            self.read,
            self.transform,
            self.collate,
            self.handover,
            self.restarts,
            list(self.errors),
            sorted(slowest, key=lambda each: -each.seconds),
            num_workers,
            dict(self.worker_memory),
            self.pictures,
            self.retries,
            self.blocked,
            self.straggling,
            self.epoch_gaps,
            self.setup,
            self.storage,
        )

    def _note_slow(self, seconds: float, index: Any) -> None:
        same = [entry for entry in self._slowest if str(entry[2]) == str(index)]
        others = [entry for entry in self._slowest if not same or entry is not same[0]]
        entry = max([(seconds, self.batches, index), *same], key=lambda each: each[0])
        self._slowest = sorted(heapq.nlargest(_SLOWEST_KEPT, [*others, entry]))


def _label(sample: SampleError | SlowSample) -> str:
    return f"sample {sample.index}" + (f" ({sample.name})" if sample.name else "")
