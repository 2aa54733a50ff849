"""What the trainer asks of a worker, and what comes back."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from batchwell.base.offload import Offload, PictureCounts, Refusal
from batchwell.base.scope import WHOLE_BATCH

# A worker's cursor is the row that it is reading, or one of these.
READING_BATCH, COLLATING, SENDING, IDLE, STARTING, SEALING = range(WHOLE_BATCH, WHOLE_BATCH - 6, -1)
PHASES = {
    READING_BATCH: "while reading a whole batch",
    COLLATING: "in collate_fn",
    SENDING: "while handing over a batch",
    IDLE: "between batches",
    STARTING: "at start-up",
    SEALING: "while preparing a batch for the GPU",
}


@dataclass(frozen=True, slots=True)
class Recipe:
    """All that a worker needs to make any batch of a loader."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    on_error: str = "raise"
    seeded: bool = False
    """The user gave a seed, so the global generators are ours whatever `worker_init_fn` does."""
    worker_init_fn: Callable[[int], None] | None = None
    num_workers: int = 0
    base_seed: int = 0
    ranks: tuple[int, int] = (0, 1)
    """(rank, world size) of the process group, by which torch shards a DataPipe."""
    offload: Offload | None = None


class Task(NamedTuple):
    """A batch of a map-style dataset. It is a pure function of the recipe and these fields."""

    key: tuple[int, ...]
    positions: Sequence[int]
    indices: Any
    probe: bool = False
    """Read the samples singly first, to find the one that makes a batched read fail."""
    refusal: Refusal | None = None


class Bookmark(NamedTuple):
    """How far one worker has come in an iterable dataset."""

    samples: int = 0
    ended: bool = False
    dataset_state: bytes | None = None
    generators: Any = None


class Opening(NamedTuple):
    """Tells a worker to begin a pass over an iterable dataset."""

    key: tuple[int, ...]
    base_seed: int
    shared_seed: int | None
    batch_size: int | None
    drop_last: bool
    bookmark: Bookmark


class Pull(NamedTuple):
    """Asks for the next batch of an iterable dataset."""

    opening: Opening | None = None


@dataclass(slots=True)
class Failure:
    """An exception, a death or a hang, and where it happened."""

    kind: Literal["exception", "crash", "hang"]
    cursor: int
    stack: str = ""
    error: Any = None
    worker: int | None = None
    pid: int = 0
    serial: int = -1
    """Of the task that was running."""
    exit_code: int | None = None
    memory: int = 0
    oom_killed: bool | None = None
    seconds: float = 0.0
    after_restart: bool = False
    attempts: int = 1
    index: Any = None
    position: int = 0


@dataclass(slots=True)
class Result:
    """The answer to a task. `batch` is a Parcel on the way, and a Lease once it has arrived."""

    has_batch: bool = False
    batch: Any = None
    samples: int = 0
    failures: list[Failure] = field(default_factory=list)
    read_seconds: float = 0.0
    transform_seconds: float = 0.0
    collate_seconds: float = 0.0
    pack_seconds: float = 0.0
    slowest: tuple[float, int] | None = None
    """(seconds, row)"""
    bookmark: Bookmark | None = None
    declined: bool = False
    """Not started, because batches turned out too large to prefetch so many."""
    pictures: PictureCounts | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Result, _RESULT_FIELDS(self)  # three times faster than the default for slots

    def take_batch(self) -> Any:
        batch, self.batch = self.batch, None
        return batch


_RESULT_FIELDS = operator.attrgetter(*(each.name for each in fields(Result)))
