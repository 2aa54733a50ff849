"""The order that a sampler gives. It resumes by running the sampler again."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils import data

from batchwell.base.errors import warn
from batchwell.libraries.generators import generators_put_back
from batchwell.order import sampler_chain
from batchwell.order.order import NotRepeated, Order, Walk
from batchwell.order.position import Position
from batchwell.order.repeats import repeated
from batchwell.order.sampler_run import SamplerRun
from batchwell.order.sampler_steps import SamplerSteps
from batchwell.order.shard import Step


class SampledOrder(Order):
    """The output of a sampler or a batch sampler, the user's or torch's."""

    def count_steps(self, epoch: int, position: Position) -> int:
        return self.dealing.shard.count_steps(len(self.sampler), self.dealing.batch_size or 1)

    def is_complete(self, epoch: int, position: Position) -> bool:
        if not position.done:
            return False
        if sampler_chain.holder_of_state(self.sampler) is not None:  # its length may follow its state
            return position.sampler_ended and position.done.is_prefix
        length = self._length()
        return length is not None and self._is_nothing_left(length - self._units_done(position))

    def walk(self, epoch: int, position: Position, snapshot_every: int = 1) -> Walk | None:
        if position.done or "next" in (position.snapshots or ()):
            self._back_to_start(position)
        else:
            position = self.resting(epoch)._replace(snapshots={})
        position = position._replace(has_begun=True)
        if self.is_sharded_by_others:
            position = position._replace(checksum=None)  # every rank has other indices, but may get rank 0's
        length = self._length() if sampler_chain.holder_of_state(self.sampler) is not None else None
        holds_position = position.sampler_state is not None and self._state_holds_position(epoch, position)
        source = SamplerSteps(self._run(epoch, position), self._indices_per_batch(), self.dealing.shard)
        if position.done.is_prefix:
            position = self._pass_over_done(position, source, holds_position)
        steps = self._with_own_state(source.steps(position.done), source, length, snapshot_every)
        if position.done:
            first = list(itertools.islice(steps, 1))
            if not source.has_more:
                return None
            steps = itertools.chain(first, steps)
        return Walk(position, steps, lambda at, index: self._candidates(source))

    def _run(self, epoch: int, position: Position) -> SamplerRun:
        if self.seed is not None:
            return SamplerRun.seeded(repeated(self.sampler, self.dealing.repeats), self.seed, epoch)
        assert position.snapshots is not None
        if "next" in position.snapshots:
            return SamplerRun.replayed(self.sampler, position.snapshots)
        return SamplerRun.recorded(self.sampler, position.snapshots, lazy=self.dealing.batch_size is not None)

    def _state_holds_position(self, epoch: int, position: Position) -> bool:
        holds_position = self._run(epoch, position).state_follows_draws()
        self._back_to_start(position)
        return holds_position

    def _pass_over_done(self, position: Position, source: SamplerSteps, holds_position: bool) -> Position:
        """Draw what was delivered again. Where that does not lead to the saved state, go by that state."""
        if self.gives_batches and self.is_sharded_by_others:  # another rank's batches had other lengths
            position = position._replace(done=source.pass_over_batches(position.sampler_batches))
        else:
            source.pass_over(position.done.count)
        is_repeated = position.checksum in (None, source.skipped_checksum)
        saved = position.sampler_state
        if is_repeated and (saved is None or source.run.is_in(saved)):
            return position
        if saved is not None and holds_position:
            source.jump_to(saved, position.done.count, self._units_done(position))
        elif saved is not None and is_repeated:
            source.run.load(saved)
        else:
            raise NotRepeated
        return position

    def _with_own_state(
        self, steps: Iterator[Step], source: SamplerSteps, length: int | None, snapshot_every: int
    ) -> Iterator[Step]:
        for count, step in enumerate(steps, 1):
            if not source.run.has_state:
                yield step
                continue
            ends_sampler = False
            if length is not None and self._is_nothing_left(length - source.units_taken):
                # Samplers count their epochs after their last index, and saved state must hold that.
                ends_sampler = source.ends_within(length - source.units_taken)
            is_due = ends_sampler or (snapshot_every > 0 and count % snapshot_every == 0)
            state = source.run.state_or_warning() if is_due and not source.has_read_ahead else None
            yield step._replace(sampler_state=state, ends_sampler=ends_sampler)
        if source.has_jumped and length not in (None, source.units_taken):
            warn(
                f"{type(self.sampler).__name__} went on from its own state, and its epoch then had "
                f"{source.units_taken} items in place of {length}. Its state_dict() leaves something out."
            )

    def _candidates(self, source: SamplerSteps) -> Sequence[Any]:
        if type(self.sampler) is data.DistributedSampler:
            return range(len(self.sampler.dataset))  # type: ignore[arg-type]
        if type(self.sampler) in (data.RandomSampler, data.SequentialSampler):
            return range(len(self.sampler.data_source))
        first = source.first_items()
        return list(itertools.chain.from_iterable(first)) if self.gives_batches else first

    def _indices_per_batch(self) -> int | None:
        return None if self.gives_batches else self.dealing.batch_size or 1

    def _units_done(self, position: Position) -> int:
        return position.sampler_batches if self.gives_batches else position.done.count

    def _length(self) -> int | None:
        try:
            with generators_put_back():  # some samplers draw a whole epoch to tell their length
                return len(self.sampler)
        except Exception:  # samplers say in many ways that they have none
            return None
