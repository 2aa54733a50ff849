"""`Supply`: turns the finished jobs of one pass into outcomes, each ready to be handed over."""

from __future__ import annotations

from typing import Any, NamedTuple

from batchwell.base.offload import Refusal
from batchwell.device.stage import Stage
from batchwell.loader import handover
from batchwell.loader.error_book import ErrorBook
from batchwell.loader.map_pass import MapPass
from batchwell.loader.stream_pass import StreamPass
from batchwell.progress.place import TOO_FEW_TO_SKIP, BatchInfo, Place
from batchwell.workers.drivers.driver import Driver, NoJobs
from batchwell.workers.drivers.inline import InlineStreamDriver
from batchwell.workers.processes.status import clock
from batchwell.workers.scheduling.jobs import Halt, Job


class Outcome(NamedTuple):
    """What one call of `next` gives: a batch, or an error. With neither, it only tells the place."""

    place: Place
    """Where the pass stands afterwards."""
    info: BatchInfo | None = None
    batch: Any = None
    error: BaseException | None = None
    is_last: bool = False
    """Then `error` is StopIteration, or one after which the pass cannot go on."""

    @property
    def is_pending(self) -> bool:
        """Whether it has yet to be handed over."""
        return self.info is not None or self.error is not None


class Supply:
    """Ctrl-C may strike anywhere in here. Then `newest` is still right, and `is_sound` tells the rest."""

    def __init__(
        self, this_pass: MapPass | StreamPass, driver: Driver, stage: Stage, errors: ErrorBook
    ) -> None:
        self.newest = Outcome(this_pass.start)
        self.notices: list[str] = []
        """Warnings to give at a point where they may raise."""
        self._pass, self._driver, self._stage, self._errors = this_pass, driver, stage, errors
        self._settings, self._tally = errors.settings, errors.tally
        self._is_halfway = False
        self._told: set[str] = set()

    @property
    def is_sound(self) -> bool:
        """If not, the pass has to be taken up again from `place_to_go_on_from`."""
        return self._driver.is_sound and not self._is_halfway

    def place_to_go_on_from(self) -> Place:
        """After the newest outcome."""
        place = self.newest.place._replace(is_loaded=True)
        if isinstance(self._driver, InlineStreamDriver) and not place.bookmarks[0].has_begun:
            return place._replace(bookmarks=(self._driver.opened_at,))  # the user's own object has moved on
        return place

    def drop_jobs(self) -> None:
        """Free the batches that were made ahead."""
        self._driver = NoJobs()

    def advance(self) -> None:
        """Work on the next job, and put what comes of it into `newest`."""
        place = self.newest.place
        try:
            job = self._driver.wait()
        except Halt as halt:
            self.newest = Outcome(place, error=self._errors.error_of_halt(halt, place), is_last=True)
            return
        if job is None:
            if place.steps_to_skip:
                self.notices.append(TOO_FEW_TO_SKIP)
            self.newest = Outcome(place, error=self._pass.sampler_error or StopIteration(), is_last=True)
            return
        self._is_halfway = True
        self._driver.take(job)
        self.newest = self._outcome_of(job, place)
        self._is_halfway = False

    def _outcome_of(self, job: Job, place: Place) -> Outcome:
        start = clock()
        try:
            batch = self._through_stage(job) if job.has_batch else None
        except Exception as error:
            return Outcome(place, error=_never_an_end(error, "moving a batch to its device"))
        if isinstance(batch, Refusal):  # a worker decodes those files, so that a bad one takes the usual path
            job.refused(batch)
            self._driver.take_back(job)
            return Outcome(place)
        if job.result is not None and job.result.notice is not None:
            self._notify(job.result.notice)
        self._tally.retries += job.retries
        if job.storage is not None:
            self._tally.storage = job.storage.plus(self._tally.storage)
        if job.tolerated:
            one_too_many = self._errors.book_tolerated(job, place, self.notices)
            if one_too_many is not None:
                return Outcome(place, error=one_too_many, is_last=True)
            place = place._replace(errors=place.errors + len(job.tolerated))
        if job.fatal is not None:
            return Outcome(place, error=self._errors.error_of_job(job, place))
        if not job.has_batch:  # every sample was skipped, or a stream has ended
            return Outcome(self._pass.after(place, job))
        if place.steps_to_skip:
            after = self._pass.after(place, job)
            return Outcome(after._replace(steps_to_skip=place.steps_to_skip - 1))
        outcome = self._with_batch(job, place, batch)
        self._tally.handover += clock() - start
        return outcome

    def _with_batch(self, job: Job, place: Place, batch: Any) -> Outcome:
        assert job.result is not None
        settings, transform = self._settings, self._settings.options.batch_transform
        if transform is not None:
            key, positions = self._pass.draw_inputs(place, job)
            try:
                batch = handover.transformed(batch, transform, settings.seed is not None, key, positions)
            except Exception as error:
                return Outcome(place, error=_never_an_end(error, "batch_transform"))
        after = self._pass.after(place, job)
        self._tally.count_batch(job.result, job.step and job.step.indices)
        if isinstance(self._pass, StreamPass):
            self._notify(self._pass.length_notice(place, after))
        if settings.options.transform_on == "gpu" and self._tally.batches == 1:
            self._notify(handover.notice_if_nothing_was_deferred(settings.dataset, self._tally.pictures))
        return Outcome(after, self._pass.info(place, job), batch)

    def _notify(self, notice: str | None) -> None:
        if notice is not None and notice not in self._told:  # each worker may send the same
            self._told.add(notice)
            self.notices.append(notice)

    def _through_stage(self, job: Job) -> Any:
        """The job's batch on its device, or a `Refusal`. The next ones then travel while the loop trains."""
        self._start_stage(job)
        ticket, job.ticket = job.ticket, None
        batch = self._stage.finish(ticket)
        if self._stage.ahead:
            for following in self._driver.finished_among_next(self._stage.ahead):
                self._start_stage(following)
        return batch

    def _start_stage(self, job: Job) -> None:
        if job.ticket is None and job.result is not None and job.result.has_batch:
            job.ticket = self._stage.start(job.result.take_batch(), self._driver.may_reuse_slots)


def _never_an_end(error: Exception, source: str) -> Exception:
    """A StopIteration would end the training loop as if the epoch were over."""
    if not isinstance(error, StopIteration):
        return error
    replacement = RuntimeError(f"{source} raised StopIteration")
    replacement.__cause__ = error
    return replacement
