"""What Accelerate expects of a prepared loader, on top of the loader's own class."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset, RandomSampler

from batchwell.base.errors import warn
from batchwell.integrations.accelerate_batches import DealtBatches
from batchwell.loader import saved_state
from batchwell.loader.dataloader import DataLoader
from batchwell.order import own_state
from batchwell.progress.place import TOO_FEW_TO_SKIP, BatchInfo


@dataclass(slots=True)
class LookAhead:
    """How the loader stood before it fetched a batch that the loop has not been given yet."""

    steps: int = 0
    last_batch: BatchInfo | None = None
    dataset_state: bytes | None = None
    choices: int = -1
    """It holds until the user chooses another place."""


class _Mixin(DataLoader[Any]):
    """`mix_into` makes a class of it that pickle cannot find by name."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, type(self).__bases__, self.__getstate__()


class SkippedByWrapper(_Mixin):
    """Within a wrapper of Accelerate's that drops its first batches. Warns if it has too few for that."""

    _least_batches = 0

    def __iter__(self) -> Any:
        count = 0
        for batch in super().__iter__():
            count += 1
            yield batch
        if count < self._least_batches:
            warn(TOO_FEW_TO_SKIP)


class Skipping(_Mixin):
    """Begins each pass after its first steps, which are not read if they can be passed over."""

    _steps_to_skip = 0

    def __len__(self) -> int:
        return max(super().__len__() - self._steps_to_skip, 0)

    def __iter__(self) -> Any:
        if self._is_skipped_epoch_over():
            return iter(())
        upcoming = self._progress.upcoming
        is_there_already = upcoming.is_loaded and upcoming.step == self._steps_to_skip
        if self._steps_to_skip and not is_there_already:
            start = upcoming.start_of(upcoming.epoch)
            self._progress.state_loaded(start._replace(steps_to_skip=self._steps_to_skip))
        return super().__iter__()

    def _is_skipped_epoch_over(self) -> bool:
        """State from an epoch's last batch has loaded as the start of the next."""
        loaded = self._progress.now.loaded
        if not self._steps_to_skip or loaded is None or not loaded.is_loaded:
            return False
        if loaded.step or not loaded.epoch:
            return False
        return isinstance(self.dataset, IterableDataset) or self._steps_to_skip >= super().__len__()


class Prepared(Skipping):
    """Tells Accelerate of its last batch, and of how many samples in that are real."""

    use_stateful_dataloader = True  # so that save_state and load_state include it
    end_of_dataloader = False
    remainder = -1
    _replaced_sampler: RandomSampler | None = None
    """The user's, where Accelerate's seedable one has taken its place."""
    _look_ahead: LookAhead
    _is_dispatched: bool
    """Whether Accelerate would have rank 0 hand out the batches. That is so here only for a single rank."""
    _drop_last: bool
    """As the user's loader had it. Accelerate does not see that of a batch sampler."""

    @property
    def total_batch_size(self) -> int:
        """Of all ranks together."""
        order = self._current_order()
        return (self._samples_in_a_batch() or 1) * (1 if order is None else order.dealing.shard.world_size)

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    @property
    def last_batch(self) -> BatchInfo | None:
        """The one that the loop has, and not the one that was fetched ahead."""
        return self._look_ahead.last_batch or super().last_batch

    def __iter__(self) -> Any:
        return _PreparedPass(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        replaced = self._replaced_sampler
        if replaced is not None and state.get("version") == 1:  # then the user's own sampler gave the order
            self.batch_sampler.sampler = vars(self)["sampler"] = replaced  # type: ignore[union-attr]
        super().load_state_dict(state)

    def _begin_pass(self) -> Iterator[Any]:
        upcoming = self._progress.upcoming
        if upcoming.is_loaded and upcoming.step and not self._steps_to_skip:
            warn(
                f"The loader resumes by itself, after step {upcoming.step} of its epoch. "
                "If the loop also passes over that many batches, take that out."
            )
        self.set_epoch(self.next_epoch)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.next_epoch)
        self.end_of_dataloader, self.remainder = False, -1
        batches: Iterator[Any] = super().__iter__()
        return batches

    def _state_before(self, steps: int) -> dict[str, Any]:
        ahead = self._look_ahead
        if not ahead.steps or ahead.choices != self._progress.now.choices:
            return super()._state_before(steps)
        settings = self._current_settings()
        dataset_state = ahead.dataset_state or saved_state.state_of_dataset(settings)
        return saved_state.save(settings, self._progress.place(steps + ahead.steps), dataset_state)

    def _real_samples_at_end(self, last_batch: Any) -> int:
        """How many of the last step's gathered samples to keep: 0 for all, -1 if that is not known."""
        if self._is_dispatched:
            return _size_of(last_batch)
        if self._drop_last or self._samples_in_a_batch() is None or not hasattr(self.dataset, "__len__"):
            return -1
        return self.total_dataset_length % self.total_batch_size

    def _samples_in_a_batch(self) -> int | None:
        """None where it varies."""
        order = self._current_order()
        if order is None:
            return self.batch_size
        if self._options.sizes is not None:
            return None
        if order.gives_batches or isinstance(order.sampler, BatchSampler | DealtBatches):
            return getattr(order.sampler, "batch_size", None)
        return order.dealing.batch_size


class _PreparedPass(Iterator[Any]):
    """Reads one batch ahead to know the last. Not a generator, which any exception would end for good."""

    def __init__(self, loader: Prepared) -> None:
        self._loader = loader
        self._gradients = sys.modules["accelerate.state"].GradientState()
        self._batches: Iterator[Any] | None = None
        self._fetched: tuple[Any, ...] = ()
        self._is_registered = self._has_ended = False
        self._info: BatchInfo | None = None
        self._dataset_state: bytes | None = None
        self._is_dataset_state_here = not loader.num_workers and own_state.is_stateful(loader.dataset)

    def __next__(self) -> Any:
        loader, ahead = self._loader, self._loader._look_ahead
        if self._batches is None:
            ahead.steps, ahead.last_batch = 0, None
            self._batches = loader._begin_pass()
            self._gradients._add_dataloader(loader)
            self._is_registered = True
        if not self._fetched and not self._has_ended:
            self._fetch()
        if not self._fetched:
            self.close()
            raise StopIteration
        if len(self._fetched) == 1 and not self._has_ended:
            self._info = loader._progress.now.last_batch
            self._dataset_state = self._state_of_dataset()
            self._fetch()
        if self._has_ended:
            loader.remainder = loader._real_samples_at_end(self._fetched[0])
            loader.end_of_dataloader = True
        batch, self._fetched = self._fetched[0], self._fetched[1:]
        ahead.steps = 0 if self._has_ended else 1
        ahead.last_batch, ahead.dataset_state = self._info, self._dataset_state
        return batch

    def close(self) -> None:
        """Give up being Accelerate's current loader."""
        self._batches, self._fetched, self._has_ended = iter(()), (), True
        if self._is_registered:
            self._is_registered = False
            self._gradients._remove_dataloader(self._loader)

    __del__ = close

    def _fetch(self) -> None:
        assert self._batches is not None
        ahead = self._loader._look_ahead
        for batch in self._batches:  # unlike next(), this leaves Ctrl-C no gap before the batch is kept
            self._fetched, ahead.steps = (*self._fetched, batch), ahead.steps + 1
            ahead.choices = self._loader._progress.now.choices
            return
        self._has_ended = True

    def _state_of_dataset(self) -> bytes | None:
        if not self._is_dataset_state_here:
            return None
        return saved_state.state_of_dataset(self._loader._current_settings())


def mix_into(loader: DataLoader[Any], mixin: type) -> None:
    """Give `loader` a class with both, and with the name of its own."""
    kind: type = type(loader)
    loader.__class__ = _class_with(mixin, kind)


@functools.cache
def _class_with(mixin: type, kind: type) -> Any:
    return kind if issubclass(kind, mixin) else type(kind.__name__, (mixin, kind), {})


def _blank(mixin: type, kind: type) -> Any:
    return object.__new__(_class_with(mixin, kind))


def _size_of(batch: Any) -> int:
    try:
        return int(sys.modules["accelerate.utils"].find_batch_size(batch))
    except (TypeError, ValueError, IndexError):  # it does not begin with a tensor
        return -1
