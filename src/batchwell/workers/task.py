"""What the trainer asks of a worker, and what comes back."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from batchwell.base.errors import is_outage
from batchwell.base.offload import Offload, PictureCounts, Refusal
from batchwell.base.scope import WHOLE_BATCH
from batchwell.order.bookmark import Bookmark, Mark, Seeds
from batchwell.order.own_state import CopyState
from batchwell.storage.meter import StorageCounts
from batchwell.transport.collation import Allocate

# A worker's cursor is the row that it is reading, or one of these.
READING_BATCH, COLLATING, SENDING, IDLE, STARTING, SEALING = range(WHOLE_BATCH, WHOLE_BATCH - 6, -1)
AMONG_THREADS = SEALING - 1  # of a failure alone
PHASES = {
    READING_BATCH: "while reading a whole batch",
    COLLATING: "in collate_fn",
    SENDING: "while handing over a batch",
    IDLE: "between batches",
    STARTING: "at start-up",
    SEALING: "while preparing a batch for the GPU",
    AMONG_THREADS: "while its threads were reading",
}


@dataclass(frozen=True, slots=True)
class Recipe:
    """All that a worker needs to make any batch of a loader."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    seeded: bool = False
    """The user gave a seed, so the global generators are ours whatever `worker_init_fn` does."""
    worker_init_fn: Callable[[int], None] | None = None
    num_workers: int = 0
    base_seed: int = 0
    ranks: tuple[int, int] = (0, 1)
    """(rank, world size) of the process group, by which torch shards a DataPipe."""
    offload: Offload | None = None
    snapshot_every: int = 0
    """After how many of its batches a worker takes a map-style dataset's own state; 0 for never."""
    threads: int = 1
    retry_on: tuple[type[BaseException], ...] = ()
    retries: int = 0
    is_remote: bool = False
    """One of our own sources within the dataset reads from a URL."""
    samples_read_together: int = 1
    """As the order's."""
    read_ahead_bytes: int | None = None
    """For all workers together, if `max_memory` was given."""
    are_workers_threads: bool = False
    """The user's context makes threads. Then ours, in the trainer, stand for `num_workers`."""
    warns_of_generators: bool = False
    """Whether to warn of draws from a generator that the dataset holds."""


class Task(NamedTuple):
    """A batch of a map-style dataset. It is a pure function of the recipe and these fields."""

    key: tuple[int, ...]
    positions: Sequence[int]
    indices: Any
    on_error: str = "raise"
    probe: bool = False
    """Read the samples singly first, to find the one that makes a batched read fail."""
    refusal: Refusal | None = None
    copy_state: CopyState | None = None
    """For the worker's copy of the dataset, before it reads."""
    suspects: frozenset[int] | None = None
    """The positions that threads were reading when a worker died. They and collation then run alone."""


class StreamRules(NamedTuple):
    """How a stream is batched and brought back to a bookmark. Most are the loader's options."""

    batch_size: int
    drop_last: bool
    on_error: str
    max_errors: int | None
    max_replay: int | None
    trust_stream_state: bool
    snapshot_every: int
    """Batches of one worker; 0 for never."""
    batches_ahead: int
    """How far a worker has read beyond the batch at which a pass is left."""


class Opening(NamedTuple):
    """Tells a worker to begin a pass over an iterable dataset, or to go on with one."""

    seeds: Seeds
    epoch: int | None
    """For the stream's `set_epoch`, unless that is the user's to call."""
    rules: StreamRules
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
    restarts_before: int = 0
    """For a hang: how many workers the pool had replaced by then."""
    attempts: int = 1
    index: Any = None
    position: int = 0
    is_tolerated: bool = False
    """A stream has passed over it by itself."""
    in_flight: dict[int, list[int]] = field(default_factory=dict)
    """If threads were reading: the rows that were running, by their task's serial."""
    is_outage: bool = field(init=False)
    """Storage is at fault, and not the sample, so nothing may pass over it."""

    def __post_init__(self) -> None:
        self.is_outage = is_outage(self.error)  # now, since the error is packed on its way to the trainer


@dataclass(slots=True)
class Result:
    """The answer to a task. `batch` is a Parcel's values on the way, and a Lease once it has arrived."""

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
    declined: bool = False
    """Not started, because batches turned out too large to prefetch so many."""
    pictures: PictureCounts | None = None
    copy_state: CopyState | None = None
    mark: Mark | None = None
    notice: str | None = None
    """A warning for the user."""
    lost_place: str | None = None
    """Why a stream had to begin its epoch again, if it had to."""
    blocked_seconds: float = 0.0
    """The part of reading, transforming and collating in which no processor was used."""
    retries: int = 0
    storage: StorageCounts | None = None
    """The traffic to URLs since the last result."""
    is_tied_to_worker: bool = False
    """The dataset holds a generator, or has asked which worker it is in: another might make another batch."""

    def values(self) -> tuple[Any, ...]:
        """The arguments that make it again. They cross between processes far quicker than a class does."""
        return _RESULT_FIELDS(self)

    def take_batch(self) -> Any:
        """The batch, which this result then no longer keeps alive."""
        batch, self.batch = self.batch, None
        return batch


class Reader:
    """What answers tasks, in a worker or in the trainer.

    It is told of tasks before their turn only while it `looks_ahead`, which may change with any `read`.
    """

    looks_ahead = False

    def batches_wanted(self, task: Any) -> int:
        """How many like `task` it should now know of, with the one that is being read."""
        return 1

    def expect(self, task: Any, serial: int) -> None:
        """This very task will be given to `read` or to `forget` later. Any thread may call it."""

    def forget(self, task: Any) -> None:
        """This task will not be read."""

    def read(self, task: Any, allocate: Allocate | None = None) -> Result:
        """The batch, or the failures that kept it from being made. `allocate` gives shared memory."""
        raise NotImplementedError


_RESULT_FIELDS = operator.attrgetter(*(each.name for each in fields(Result)))
