"""The iterator: it joins a pass, its crew and its stage, and tells `Progress` of each batch."""

from __future__ import annotations

import os
from typing import Any, Protocol

from batchwell.base.errors import warn
from batchwell.device.stage import Stage
from batchwell.libraries import torch_private
from batchwell.loader import handover
from batchwell.loader.advice import Setup
from batchwell.loader.crew import Crew
from batchwell.loader.epochs import Epochs
from batchwell.loader.error_book import ErrorBook
from batchwell.loader.map_pass import MapPass
from batchwell.loader.seeding import Seeding
from batchwell.loader.settings import Settings
from batchwell.loader.stats import Tally
from batchwell.loader.stream_pass import StreamPass
from batchwell.loader.supply import Outcome, Supply
from batchwell.progress.place import Place
from batchwell.progress.progress import Ticket
from batchwell.workers.processes.status import clock
from batchwell.workers.streams.dataset_copy import StreamCopy


class _Loader(Protocol):
    """What an iterator needs of its loader."""

    def _settings_for_pass(self) -> Settings: ...


class LoaderIterator(torch_private.IteratorBase):
    """Runs one pass, or with persistent workers one after another."""

    def __init__(self, loader: _Loader, epochs: Epochs, tally: Tally, stream_copy: StreamCopy) -> None:
        self.crew = Crew(tally, stream_copy)
        self._epochs, self._progress, self._tally = epochs, epochs.progress, tally
        self._pid = os.getpid()
        self._stage: Stage | None = None
        self._is_open = self._has_delivered = False
        self._supply: Supply
        self._ticket: Ticket
        self.restart(loader)

    def restart(self, loader: _Loader) -> None:
        """Begin a new pass. Persistent workers are kept."""
        self._settings = settings = loader._settings_for_pass()
        self._tally.setup = Setup.of(settings)
        self._offload = handover.choose_offload(settings)
        if self._stage is not None:
            self._stage.close()
        self._stage = handover.choose_stage(settings, self._offload)
        self._handed_over: float | None = None
        self._epochs.follow_sampler(settings.order)
        place = self._progress.upcoming
        if self._is_open and settings.tracks_copies:  # the workers have read beyond where the pass was left
            place = place._replace(is_loaded=True)
        self._is_open = False
        self._begin(place, None)

    def close(self) -> None:
        """End the pass, and stop the workers."""
        self._is_open = False
        if self._stage is not None:
            self._stage.close()
        self.crew.close()
        self._supply.drop_jobs()

    @property
    def is_running(self) -> bool:
        """Whether it is the loader's newest, and has not ended."""
        return self._is_open and self._progress.is_newest(self._ticket)

    def __iter__(self) -> LoaderIterator:
        return self

    def __len__(self) -> int:
        if self._settings.order is None:
            raise TypeError("an iterator over an IterableDataset has no length")
        place = self._supply.newest.place
        return self._settings.order.count_steps(place.epoch, place.position)

    def __reduce__(self) -> Any:
        raise NotImplementedError("a loader's iterator cannot be pickled; save loader.state_dict() instead")

    def __next__(self) -> Any:
        try:
            outcome = self._next_outcome()
        except StopIteration as error:  # it would end the training loop as if the epoch were over
            raise RuntimeError("the dataset or the sampler raised StopIteration") from error
        before, spent = self._progress.now, Outcome(outcome.place)
        try:
            # The one point at which a batch counts as delivered. Nothing that Ctrl-C can strike follows.
            self._tell_progress(outcome)
            self._supply.newest = spent
            if outcome.error is None:
                return outcome.batch
        except BaseException:
            self._supply.newest = outcome
            self._progress.undo(before)
            raise
        to_raise = outcome.error
        del self, outcome  # a traceback that someone keeps must not keep the workers running
        try:
            raise to_raise
        finally:
            del to_raise

    def _next_outcome(self) -> Outcome:
        """The same one until `__next__` has handed it over."""
        start = clock()
        if self._handed_over is not None:
            self._tally.loop += start - self._handed_over
            self._handed_over = None
        if self._is_open and not self._has_delivered:
            self._catch_up()
        while not self._supply.newest.is_pending:
            if not self._is_open:
                return Outcome(self._supply.newest.place, error=StopIteration())
            self._advance()
        while self._supply.notices:
            warn(self._supply.notices.pop(0))
        outcome = self._supply.newest
        if outcome.is_last:
            self._wind_up(outcome)
        now = clock()
        self._tally.wait += now - start
        if not self._has_delivered and self._tally.batches > 1:
            self._tally.epoch_gaps += now - start
        if outcome.error is None:
            self._handed_over, self._has_delivered = now, True
        return outcome

    def _advance(self) -> None:
        if self.crew.is_bound_to_process and self._pid != os.getpid():
            raise RuntimeError("this iterator's workers belong to the process that called iter()")
        if not self._supply.is_sound:
            self._take_up_again()
        else:
            self._supply.advance()

    def _tell_progress(self, outcome: Outcome) -> None:
        if outcome.info is not None:
            self._progress.batch_delivered(self._ticket, outcome.place, outcome.info)
        elif outcome.is_last and isinstance(outcome.error, StopIteration):
            self._progress.pass_ended(self._ticket, outcome.place)

    def _wind_up(self, outcome: Outcome) -> None:
        self._is_open = False
        has_ended_well = isinstance(outcome.error, StopIteration)
        if not has_ended_well:
            self.crew.abort()
        if not (has_ended_well and self._settings.persistent_workers):
            self.close()

    def _catch_up(self) -> None:
        """Before the first batch: the epoch may have been set since `iter()`, as Lightning does."""
        progress, ticket = self._progress, self._ticket
        self._epochs.follow_sampler(self._settings.order)
        is_taken_by_another_pass = self._settings.seed is not None and progress.was_used_up(ticket)
        if is_taken_by_another_pass or progress.was_redirected(ticket):
            # Whatever has read from the dataset so far has to be brought to the new place.
            self._begin(progress.upcoming._replace(is_loaded=True), ticket)

    def _begin(self, place: Place, again: Ticket | None) -> None:
        supply = self._new_supply(place)
        self._epochs.note_sampler(self._settings.order)
        self._supply, self._has_delivered, self._is_open = supply, False, True
        self._ticket = self._progress.pass_begun(supply.newest.place, again)

    def _take_up_again(self) -> None:
        """After an interruption in the middle of a job: as a resume from the last outcome would."""
        assert self._stage is not None
        self._stage.close()
        place, order = self._supply.place_to_go_on_from(), self._settings.order
        if order is not None and not place.position.done:
            order.restore(place.epoch, place.position)
        supply = self._new_supply(place)
        if supply.newest.place.epoch != place.epoch:  # nothing was left of this one
            supply.newest = Outcome(place, error=StopIteration(), is_last=True)
        self._supply = supply

    def _new_supply(self, place: Place) -> Supply:
        assert self._stage is not None
        settings = self._settings
        seeding = Seeding(settings, self.crew.workers_seed)
        this_pass: MapPass | StreamPass
        if settings.order is None:
            this_pass = StreamPass(settings, place, seeding)
        else:
            this_pass = MapPass(settings, settings.order, place, seeding)
        driver = self.crew.driver_for(settings, this_pass, self._offload)
        return Supply(this_pass, driver, self._stage, ErrorBook(settings, self.crew.recipe, self._tally))
