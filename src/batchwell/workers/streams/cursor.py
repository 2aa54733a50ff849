"""A moving place in one pass over a stream: it makes the batches and keeps their fingerprint."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from batchwell.base.errors import is_outage
from batchwell.base.scope import BatchScope, running_scope
from batchwell.libraries import torch_private
from batchwell.libraries.generators import GeneratorStates
from batchwell.order import own_state
from batchwell.order.bookmark import Seeds, Snapshot
from batchwell.order.fingerprint import fingerprint_of
from batchwell.order.own_state import OwnState
from batchwell.transport.collation import Allocate
from batchwell.workers.failures.exceptions import add_to_message
from batchwell.workers.processes.status import Status
from batchwell.workers.reading import collate, seal
from batchwell.workers.stopwatch import Stopwatch
from batchwell.workers.streams.dataset_copy import StreamCopy
from batchwell.workers.task import Failure, Recipe, Result, StreamRules

_END = object()
_MOST_ERRORS_IN_A_BATCH = 10_000  # without max_errors; by then the stream is at fault, and not a sample
_DEAD_GENERATOR = (
    "on_error cannot pass over this: an exception ends a generator for good. Catch it inside the generator, "
    "or give the stream an iterator with __next__."
)


class Cursor:
    """Begins at a pass's start or at a snapshot, and moves forward a batch at a time."""

    def __init__(
        self, copy: StreamCopy, recipe: Recipe, status: Status, worker: int | None, rules: StreamRules
    ) -> None:
        self.copy = copy
        self.rules = rules
        self.samples = 0
        self.fingerprint: int | None = 0
        self.ended = False
        self.owns_generators = worker is not None or recipe.seeded
        self._recipe, self._status, self._worker = recipe, status, worker or 0
        self._seeds: Seeds
        self._items: Iterator[Any] = iter(())
        self._is_iterator_stateful = False
        self._take_first: Callable[[], Any] | None = None
        """After a state was loaded, the first sample tells what the stream has made of it."""
        self._notice: str | None = None

    @property
    def has_state(self) -> bool:
        """Whether the stream or its iterator has a `state_dict`."""
        return self.copy.is_stateful or self._is_iterator_stateful

    def begin(self, seeds: Seeds, after_load: bool = False) -> Snapshot:
        """A new pass, from whatever state the copy is in. Returns that state."""
        self.samples, self.fingerprint = 0, 0
        start = self._snapshot(self.copy.state(may_be_early=True))
        self._open(seeds)
        self.copy.passes += 1
        if after_load and self.copy.is_stateful:
            self._take_first = lambda: self._past_old_end(start)
        elif self.copy.echo is not None:
            self._take_first = lambda: self._without_echo(start)
        return start

    def load(self, snapshot: Snapshot) -> None:
        """Give the copy and the generators their states, for the next `begin`."""
        self.copy.load_for_new_pass(snapshot.own)
        self.load_generators(snapshot)

    def load_generators(self, snapshot: Snapshot) -> None:
        """Those that the stream holds, and the global ones unless they are the trainer's."""
        self.copy.load_generators(snapshot.own)
        if snapshot.generators is not None and self.owns_generators:
            GeneratorStates.from_plain(snapshot.generators).restore()

    def jump_to(self, seeds: Seeds, snapshot: Snapshot) -> None:
        """Go on from the stream's own state, as torchdata resumes."""
        self.copy.load(snapshot.own)
        self._open(seeds)
        own_state.give(self._items, snapshot.own.iterator)
        self.load_generators(snapshot)
        self.samples, self.fingerprint = snapshot.samples, snapshot.fingerprint
        if self.copy.is_stateful:
            self._take_first = self._note_echo

    def touch(self) -> None:
        """Begin a pass and leave it, for the sake of what the stream counts."""
        self._status.enter(0)
        next(iter(self.copy.dataset), None)
        self.copy.passes += 1

    def snapshot(self) -> Snapshot:
        """Of the place after the last batch."""
        iterator = own_state.ask(self._items) if self._is_iterator_stateful else None
        return self._snapshot(self.copy.state(may_be_early=not self.samples)._replace(iterator=iterator))

    def read(self, batch_size: int, allocate: Allocate | None = None) -> Result:
        """The next batch. Unless the last of its failures is fatal, they are samples that it passed over."""
        result, stopwatch = Result(), Stopwatch()
        offload = self._recipe.offload
        deferral = None if offload is None else offload.begin(None)
        positions = range(self.samples, self.samples + batch_size + _MOST_ERRORS_IN_A_BATCH + 1)
        with BatchScope((*self._seeds.key, self._worker), positions, self._status.cursor, deferral) as scope:
            samples = self._take(batch_size, result)
            is_dropped = len(samples) < batch_size and self.rules.drop_last
            if samples and not is_dropped:
                collate(
                    self._recipe,
                    self._status,
                    samples if self._recipe.batched else samples[0],
                    allocate,
                    result,
                )
            if result.has_batch and self.fingerprint is not None:
                self.fingerprint = fingerprint_of(result.batch, self.fingerprint)
            seal(scope, self._status, allocate, result)
        result.samples = len(samples)
        result.transform_seconds = scope.transform_seconds
        seconds, result.blocked_seconds = stopwatch.read()
        result.read_seconds = seconds - result.transform_seconds - result.collate_seconds
        return result

    def _open(self, seeds: Seeds) -> None:
        dataset = self.copy.dataset
        self._seeds, self._take_first = seeds, None
        if seeds.shared_seed is not None and torch_private.is_datapipe(dataset):
            torch_private.seed_datapipe(dataset, seeds.shared_seed)
        self._status.enter(0)
        self.ended = True  # for the case that iter() raises
        self._items = iter(dataset)
        self.ended = False
        self._is_iterator_stateful = self._items is not dataset and own_state.is_stateful(self._items)

    def _snapshot(self, own: OwnState) -> Snapshot:
        generators = GeneratorStates.capture().to_plain() if self.owns_generators else None
        return Snapshot(self.samples, self.fingerprint, own, generators, self.copy.counters())

    def _take(self, count: int, result: Result) -> list[Any]:
        samples: list[Any] = []
        first = self.samples
        while len(samples) < count and not self.ended:
            self._status.enter(self.samples - first)
            try:
                sample = self._next_sample()
            except Exception as error:
                is_tolerated = self._may_pass_over(error, len(result.failures))
                result.failures.append(
                    Failure("exception", 0, error=error, index=self.samples, is_tolerated=is_tolerated)
                )
                if not is_tolerated:
                    return []
                self.samples += 1
                continue
            self.ended = sample is _END
            if not self.ended:
                samples.append(sample)
                self.samples += 1
        if self.ended and result.failures and result.failures[-1].index == self.samples - 1:
            result.notice = "The stream ended right after a bad sample. The error may have cut it short."
        result.notice, self._notice = self._notice or result.notice, None
        return samples

    def _next_sample(self) -> Any:
        take_first = self._take_first
        if take_first is None:
            return next(self._items, _END)
        self._take_first = None
        return take_first()

    def _take_one(self) -> Any:
        return next(self._items, _END)  # never iter() again: that may start it over

    def _may_pass_over(self, error: Exception, earlier_errors: int) -> bool:
        if self.rules.on_error == "raise" or earlier_errors >= _MOST_ERRORS_IN_A_BATCH:
            return False
        if is_outage(error):
            return False
        if _has_ended_a_generator(error):
            add_to_message(error, _DEAD_GENERATOR)
            return False
        return self.rules.max_errors is None or earlier_errors <= self.rules.max_errors

    def _note_echo(self) -> Any:
        sample = self._take_one()
        self.copy.echo = own_state.ask_if_ready(self.copy.dataset)
        return sample

    def _without_echo(self, start: Snapshot) -> Any:
        """If this pass began from a state that was loaded for an earlier one, begin it properly."""
        sample = self._take_one()
        if not self._is_at_echo():
            return sample
        self._first_sample_anew(start)
        is_stuck = self._is_at_echo()  # otherwise it stood there by chance
        self.copy.load_for_new_pass(OwnState(self.copy.untouched) if is_stuck else start.own)
        return self._first_sample_anew(start)

    def _is_at_echo(self) -> bool:
        return own_state.is_same(own_state.ask_if_ready(self.copy.dataset), self.copy.echo)

    def _past_old_end(self, start: Snapshot) -> Any:
        """Given the state of a pass's end, many streams first give the nothing that was left of that pass."""
        try:
            sample = self._take_one()
        except Exception as error:
            return self._without_loaded_state(start, error)
        if sample is _END:
            sample = self._first_sample_anew(start)
        if sample is _END and self.copy.untouched is not None:
            self.copy.load_for_new_pass(OwnState(self.copy.untouched))
            sample = self._first_sample_anew(start)
        return sample

    def _without_loaded_state(self, start: Snapshot, error: Exception) -> Any:
        """A stream round one of Hugging Face's may raise on the state of one of several workers."""
        if self.copy.untouched is None or own_state.is_same(start.own.holder, self.copy.untouched):
            raise error
        self.copy.load_for_new_pass(OwnState(self.copy.untouched))
        sample = self._first_sample_anew(start)
        self._notice = (
            f"{type(self.copy.dataset).__name__} raised {error!r} after it was given its own state, "
            "so it begins this epoch without that."
        )
        return sample

    def _first_sample_anew(self, start: Snapshot) -> Any:
        self.load_generators(start)
        scope = running_scope()
        assert scope is not None
        scope.rewind()
        self._open(self._seeds)
        return self._take_one()


def _has_ended_a_generator(error: Exception) -> bool:
    """Generator expressions within the code that reads one sample do not count."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    theirs = [code for code in codes if code.co_filename != __file__]
    return any(
        code.co_flags & inspect.CO_GENERATOR and (code.co_name != "<genexpr>" or code is theirs[0])
        for code in theirs
    )
