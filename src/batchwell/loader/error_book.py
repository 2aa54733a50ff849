"""What a pass makes of failures: a warning for those that it passes over, and an error for the rest."""

from __future__ import annotations

from dataclasses import dataclass, replace

from batchwell.base.wrappers import sample_name
from batchwell.loader.settings import Settings
from batchwell.loader.stats import SampleError, Tally
from batchwell.progress.place import Place
from batchwell.workers.failures import messages, remedies
from batchwell.workers.failures.report import WrittenReport, write_report
from batchwell.workers.scheduling.jobs import Halt, Job
from batchwell.workers.task import SEALING, Failure, Recipe, Task


@dataclass(frozen=True, slots=True)
class ErrorBook:
    """For one pass."""

    settings: Settings
    recipe: Recipe
    tally: Tally

    def book_tolerated(self, job: Job, place: Place, notices: list[str]) -> BaseException | None:
        """Note the samples that were skipped or replaced. Returns an error if they are too many."""
        dataset, options = self.settings.dataset, self.settings.options
        for count, failure in enumerate(job.tolerated, place.errors + 1):
            cause = messages.describe_cause(failure)
            name = sample_name(dataset, failure.index)
            self.tally.errors.append(SampleError(failure.index, name, failure.kind, cause, place.epoch))
            if options.max_errors is not None and count > options.max_errors:
                return self._one_too_many(job, failure, place, count)
            action = "Skipped" if options.on_error == "skip" or self.settings.order is None else "Replaced"
            notices.append(
                f"{action} {messages.describe_sample(dataset, failure.index)} in epoch {place.epoch}: {cause}"
            )
            if failure is not job.fatal:
                failure.error = None  # its traceback leads back to it, and would keep the batch alive
        return None

    def error_of_job(self, job: Job, place: Place) -> BaseException:
        """For a batch that has failed. The pass can go on afterwards."""
        assert job.fatal is not None
        return self._error(job.fatal, job.task if isinstance(job.task, Task) else None, place)

    def error_of_halt(self, halt: Halt, place: Place) -> BaseException:
        """For a failure that ends the pass."""
        return self._error(halt.failure, None, place, halt.advice)

    def _one_too_many(self, job: Job, failure: Failure, place: Place, count: int) -> BaseException:
        advice = (
            f"That is bad sample number {count} of this epoch, and max_errors is "
            f"{self.settings.options.max_errors}. loader.stats().errors lists them."
        )
        alone = (
            Task(job.task.key, [failure.position], [failure.index]) if isinstance(job.task, Task) else None
        )
        return self._error(replace(failure, cursor=0), alone, place, advice)

    def _error(self, failure: Failure, task: Task | None, place: Place, advice: str = "") -> BaseException:
        report = None
        if failure.cursor != SEALING:  # `replay` makes its pictures on the CPU, and would not meet this
            report = write_report(
                self.recipe, {**self.settings.for_report(), "epoch": place.epoch}, task, failure
            )
        next_steps = self._next_steps(failure, task, report, advice)
        indices, path = task and task.indices, report.path if report else None
        return messages.to_error(self.settings.dataset, failure, indices, path, next_steps)

    def _next_steps(
        self, failure: Failure, task: Task | None, report: WrittenReport | None, advice: str
    ) -> list[str]:
        """`task` is None for a stream, and for a failure that is not one batch's."""
        if cure := remedies.advice_on_cause(failure):
            return [line for line in (advice, cure) if line]
        lines = [advice] if advice else remedies.possible_causes(failure)
        if task is not None:
            lines += remedies.replaying(failure, report)
        if task is not None and not advice:
            options = self.settings.options
            lines += remedies.passing_over(failure, options.on_error, options.max_errors)
        return lines
