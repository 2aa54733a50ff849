"""Answering the trainer's pulls on a stream: a batch, and a mark from which another process can go on."""

from __future__ import annotations

import contextlib

from batchwell.libraries import torch_private
from batchwell.libraries.generators import generators_put_back
from batchwell.order.bookmark import Bookmark, Mark, Snapshot, Start
from batchwell.transport.collation import Allocate
from batchwell.workers.processes.status import Status
from batchwell.workers.streams import rewinding
from batchwell.workers.streams.cursor import Cursor
from batchwell.workers.streams.dataset_copy import StreamCopy
from batchwell.workers.streams.rewinding import Shortfall
from batchwell.workers.task import Failure, Opening, Pull, Reader, Recipe, Result

_HOW_TO_REPEAT = (
    "Seed its shuffles (in WebDataset, use detshuffle), "
    "or pass trust_stream_state=True to skip ahead unchecked."
)


class StreamReader(Reader):
    """Runs in a worker, or in the trainer when `worker` is None."""

    def __init__(self, recipe: Recipe, status: Status, worker: int | None, copy: StreamCopy) -> None:
        self._recipe, self._status, self._worker, self._copy = recipe, status, worker, copy
        self._base_seed = None if worker is None else recipe.base_seed
        self._cursor: Cursor
        self.unreported_start: Start | None = None
        self._batches = 0
        self._notice: str | None = None
        self._lost_place: str | None = None
        self._not_reached: Opening | None = None
        """Set while it goes to a bookmark. If an error stops that, the next pull tries again."""

    def open(self, opening: Opening) -> None:
        """Begin a pass, or go on with one from its bookmark."""
        self._cursor = Cursor(self._copy, self._recipe, self._status, self._worker, opening.rules)
        self._batches, self.unreported_start = 0, None
        bookmark, self._not_reached = opening.bookmark, opening
        if opening.epoch is not None:
            self._copy.dataset.set_epoch(opening.epoch)
        missed_pass = None if self._copy.is_in_step else bookmark.earlier
        if bookmark.has_begun:
            self._rewind(opening)
        elif not self._copy.is_in_step:
            self._prepare_for_new_pass(missed_pass, opening.epoch)
        self._copy.unfinished_start = bookmark.start
        self._copy.is_in_step, self._not_reached = True, None
        if not bookmark.has_begun:
            self._begin(opening, after_load=missed_pass is not None and missed_pass.ended)

    def read(self, task: Pull, allocate: Allocate | None = None) -> Result:
        """The next batch with its mark, or a failure."""
        self._status.enter(0)
        try:
            opening = task.opening or self._not_reached
            if opening is not None:
                self.open(opening)
            result = self._cursor.read(self._cursor.rules.batch_size, allocate)
            if all(failure.is_tolerated for failure in result.failures):
                result.mark = self._mark()
        except Exception as error:
            result = Result(failures=[Failure("exception", 0, error=error, index=self._cursor.samples)])
        result.notice = self._notice or result.notice
        result.lost_place, self._notice, self._lost_place = self._lost_place, None, None
        return result

    def _begin(self, opening: Opening, after_load: bool) -> None:
        self._seed(opening)
        earlier_passes = self._copy.passes
        snapshot = self._cursor.begin(opening.seeds, after_load)
        self.unreported_start = Start(opening.seeds, earlier_passes, snapshot)

    def _seed(self, opening: Opening) -> None:
        """Persistent workers without a seed keep their base seed, and draw on as torch's do."""
        if self._cursor.owns_generators and opening.seeds.base_seed != self._base_seed:
            self._base_seed = opening.seeds.base_seed
            torch_private.seed_as_worker(self._base_seed, self._worker or 0)
        self._forget_seeding()

    def _forget_seeding(self) -> None:
        """With a seed, every pass begins from seeded generators, also one that repeats an epoch."""
        if self._recipe.seeded:
            self._base_seed = None

    def _rewind(self, opening: Opening) -> None:
        self._seed(opening)
        with self._trainers_generators_kept():
            shortfall = rewinding.rewind(self._cursor, opening.seeds, opening.bookmark)
        if shortfall is None:
            return
        problem = self._describe(shortfall)
        if shortfall.has_own_state:
            self._notice = (
                f"{problem} It goes on from its own state_dict(), so samples that this leaves out, such as "
                "those in a shuffle buffer, are lost. For a stream that cannot repeat, such as a queue, "
                "trust_stream_state=True loads the state without reading any batch again."
            )
            return
        self._lost_place = problem
        self._notice = f"{problem} It starts its epoch again. {_HOW_TO_REPEAT}"
        self._base_seed = None
        self._begin(opening, after_load=False)

    def _prepare_for_new_pass(self, missed_pass: Bookmark | None, epoch: int | None) -> None:
        """Put a copy that is out of step as the last pass left its own, or as it was before any pass."""
        if epoch is None and self._worker is None:
            epoch = self._copy.epoch_chosen_by_user()
        if missed_pass is not None:
            self._relive(missed_pass)
        elif self._copy.unfinished_start is not None:
            self._copy.load_for_new_pass(self._copy.unfinished_start.snapshot.own)
        else:
            return
        if epoch is not None:  # the stream's own state may have brought the last pass's back
            self._copy.dataset.set_epoch(epoch)

    def _relive(self, missed_pass: Bookmark) -> None:
        with self._trainers_generators_kept():
            shortfall = rewinding.relive(self._cursor, missed_pass)
        self._forget_seeding()
        if shortfall is not None:
            self._notice = f"{self._describe(shortfall)} What it gave in that check was dropped."

    def _describe(self, shortfall: Shortfall) -> str:
        where = "" if self._worker is None else f" in worker {self._worker}"
        return f"{type(self._copy.dataset).__name__} cannot go on exactly{where}: {shortfall.reason}."

    def _trainers_generators_kept(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._cursor.owns_generators else generators_put_back()

    def _mark(self) -> Mark:
        cursor, start = self._cursor, self.unreported_start
        self._batches += 1
        size = cursor.rules.batch_size
        if self._worker is None and (self._batches == 1 or cursor.ended):  # where streams count epochs
            self._copy.note_epoch()
        if start is not None:
            start = start._replace(
                first_size=size, first_samples=cursor.samples, first_fingerprint=cursor.fingerprint
            )
            self.unreported_start, self._copy.unfinished_start = None, start
        if cursor.ended:
            self._copy.unfinished_start = None
        return Mark(cursor.samples, cursor.ended, cursor.fingerprint, size, self._snapshot_if_due(), start)

    def _snapshot_if_due(self) -> Snapshot | None:
        cursor = self._cursor
        every = cursor.rules.snapshot_every
        is_due = cursor.has_state and every > 0 and self._batches % every == 0
        return cursor.snapshot() if is_due or cursor.ended else None
