"""A point in a loader's run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from batchwell.order.bookmark import Bookmark
from batchwell.order.own_state import CopyState
from batchwell.order.position import Position

TOO_FEW_TO_SKIP = (
    "The epoch ended before all the batches that were to be skipped. If the run had come further than one "
    "pass over this stream, it now repeats what it had seen since."
)


class History(NamedTuple):
    """What earlier epochs have left behind that bears on later ones."""

    workers_epoch: int | None = None
    """In which persistent workers started. They keep that epoch's `get_worker_info().seed`."""
    workers_seed: int | None = None
    """The same for a loader without a seed, which draws it."""
    generator_marks: tuple[int, ...] = ()
    """Without a seed: a hash of each global generator's state at the start of each pass."""
    spent_marks: tuple[int, ...] = ()
    """Those of a run before a resume. A pass that began from one would repeat an epoch."""


class Place(NamedTuple):
    """All that decides which batches follow."""

    epoch: int = 0
    step: int = 0
    errors: int = 0
    """Samples that were skipped or replaced in this epoch."""
    base_seed: int | None = None
    """What a pass without a seed drew for its workers."""
    shared_seed: int | None = None
    """What a pass over a DataPipe drew for all ranks. In saved state, the bookmarks hold it."""
    position: Position = Position()
    """For a map-style dataset."""
    bookmarks: tuple[Bookmark, ...] = ()
    """For a stream: one for each worker."""
    copies: tuple[CopyState, ...] = ()
    """For a map-style dataset with a state of its own: one for each worker."""
    turn: int = 0
    """The worker that gives the next batch, where that matters."""
    history: History = History()
    is_loaded: bool = False
    """The dataset and its workers have yet to be brought here, as to a place from saved state."""
    steps_to_skip: int = 0
    """For frameworks that resume by a count of steps, and not from our state."""

    @property
    def stream_samples(self) -> int:
        return sum(bookmark.samples for bookmark in self.bookmarks)

    @property
    def known_shared_seed(self) -> int | None:
        starts = (each.start for each in self.bookmarks if each.start is not None)
        return next((start.seeds.shared_seed for start in starts), self.shared_seed)

    def moved(
        self,
        steps: int,
        position: Position,
        bookmarks: tuple[Bookmark, ...],
        copies: tuple[CopyState, ...],
        turn: int,
    ) -> Place:
        """Further on in the same pass. It runs for each batch, and is three times faster than `_replace`."""
        return Place(
            self.epoch,
            self.step + steps,
            self.errors,
            self.base_seed,
            self.shared_seed,
            position,
            bookmarks,
            copies,
            turn,
            self.history,
            False,
            self.steps_to_skip,
        )

    def start_of(self, epoch: int) -> Place:
        """The start of a new pass, with what a pass that stops here hands on."""
        return Place(
            epoch,
            bookmarks=tuple(each.for_next_pass() for each in self.bookmarks),
            copies=self.copies,
            history=self.history,
            is_loaded=self.is_loaded,
        )


@dataclass(frozen=True, slots=True)
class BatchInfo:
    """`loader.last_batch`. An iterable dataset has no `indices` or `padding`: both are None."""

    epoch: int
    step: int
    indices: list[Any] | None
    padding: list[bool] | None
