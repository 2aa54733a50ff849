"""Where a loader's time goes, and what went wrong on the way."""

from __future__ import annotations

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from batchwell.base.offload import PictureCounts
from batchwell.base.wrappers import sample_name
from batchwell.memory.limits import cores_of_rank
from batchwell.workers.task import Result

_SLOWEST_KEPT = 5
_ERRORS_KEPT = 100_000
_NEGLIGIBLE_WAIT = 0.05
_NO_PICTURES = PictureCounts()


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
        if not self.batches:
            return "No batch has been loaded yet."
        if self.wait_fraction < _NEGLIGIBLE_WAIT:
            return "The loader keeps up, so a faster one would not speed up training."
        stage = max(self._stages(), key=self._stages().__getitem__)
        spare = cores_of_rank()
        if self.num_workers < spare and (self.num_workers or spare > 1) and stage != "hand-over":
            return f"Training waits for data, mostly for {stage}: try num_workers={spare}."
        remedies = {
            "reading": "speed up the dataset, starting with the slowest samples",
            "transforming": "use cheaper transforms, or move them to the device with batch_transform=",
            "collating": "return fewer or smaller arrays per sample, or simplify collate_fn",
            "hand-over": "send fewer, smaller objects (uint8, arrays rather than lists)",
        }
        if self.pictures.cpu:
            remedies["transforming"] = "use cheaper transforms, or run them on a GPU with transform_on="
        if self.pictures.gpu or self.pictures.mixed:
            remedies["transforming"] = "store pictures as baseline JPEGs, and use only steps with a GPU form"
            remedies["hand-over"] = "the GPU is the limit, so store smaller pictures"
        return f"Training waits for data, mostly for {stage}: {remedies[stage]}."

    def as_dict(self, prefix: str = "") -> dict[str, float]:
        """Numbers only, for a logger."""
        names = ["batches", "samples", "restarts", "wait_fraction", "wait_seconds", "loop_seconds"]
        names += [f"{stage}_seconds" for stage in ("read", "transform", "collate", "handover")]
        flat = {name: getattr(self, name) for name in names}
        flat["errors"] = len(self.errors)
        flat["slowest_sample_seconds"] = self.slowest[0].seconds if self.slowest else 0.0
        flat["worker_memory_bytes"] = max(self.worker_memory.values(), default=0)
        flat.update({f"pictures_{way}": count for way, count in self.pictures._asdict().items()})
        return {prefix + name: value for name, value in flat.items()}

    def __str__(self) -> str:
        lines = [
            f"{self.batches:,} batches, {self.samples:,} samples, {self.num_workers} workers",
            f"waited    {self.wait_seconds:.2f} s, {self.wait_fraction:.0%} of the loop's time",
            "work      " + ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in self._stages().items()),
        ]
        if any(self.pictures):
            gpu, mixed, cpu = self.pictures
            lines.append(f"pictures  {gpu:,} on the GPU, {mixed:,} begun by a worker, {cpu:,} on the CPU")
        if self.slowest:
            slow = (f"{_label(each)} {each.seconds * 1000:,.1f} ms" for each in self.slowest[:3])
            lines.append("slowest   " + ", ".join(slow))
        if self.worker_memory:
            lines.append(
                f"memory    up to {max(self.worker_memory.values()) / 2**20:,.0f} MiB resident per worker"
            )
        lines.append(f"failures  {self.restarts} restarts, {len(self.errors)} errors")
        lines += [f"  {_label(error)}: {error.message.splitlines()[0]}" for error in self.errors[:5]]
        return "\n".join([*lines, self.advice])

    __repr__ = __str__

    def _stages(self) -> dict[str, float]:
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
    restarts: int = 0
    pictures: PictureCounts = _NO_PICTURES
    errors: deque[SampleError] = field(default_factory=lambda: deque(maxlen=_ERRORS_KEPT))
    worker_memory: dict[int, int] = field(default_factory=dict)
    _slowest: list[tuple[float, int, Any]] = field(default_factory=list)

    def count_restart(self) -> None:
        self.restarts += 1

    def count_batch(self, result: Result, indices: Any) -> None:
        """Add a delivered batch."""
        self.batches += 1
        self.samples += result.samples
        self.read += result.read_seconds
        self.transform += result.transform_seconds
        self.collate += result.collate_seconds
        self.handover += result.pack_seconds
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
        )

    def _note_slow(self, seconds: float, index: Any) -> None:
        same = [entry for entry in self._slowest if str(entry[2]) == str(index)]
        others = [entry for entry in self._slowest if not same or entry is not same[0]]
        entry = max([(seconds, self.batches, index), *same], key=lambda each: each[0])
        self._slowest = sorted(heapq.nlargest(_SLOWEST_KEPT, [*others, entry]))


def _label(sample: SampleError | SlowSample) -> str:
    return f"sample {sample.index}" + (f" ({sample.name})" if sample.name else "")
