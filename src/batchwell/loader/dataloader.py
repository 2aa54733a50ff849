"""`DataLoader`: torch's arguments and ours."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeGuard, TypeVar

import torch
from torch.utils import data

from batchwell.base.errors import warn
from batchwell.libraries import torch_private
from batchwell.loader import first_release, hooks, order_choice, samplers, saved_state
from batchwell.loader.epochs import Epochs
from batchwell.loader.iterator import LoaderIterator
from batchwell.loader.option_attributes import OptionAttributes
from batchwell.loader.options import NAMES, Options, RetryOn
from batchwell.loader.order_watch import OrderWatch, warn_of_peek_at_stream
from batchwell.loader.settings import TORCH_ATTRIBUTES, UNCHOSEN_PREFETCH, Settings, resolve_workers
from batchwell.loader.stats import Stats, Tally
from batchwell.order import stream_epoch
from batchwell.order.budgeted import BudgetedOrder
from batchwell.order.order import Order
from batchwell.progress.place import BatchInfo
from batchwell.progress.progress import Progress
from batchwell.workers.streams.dataset_copy import StreamCopy

if TYPE_CHECKING:
    from typing_extensions import Self

Sample = TypeVar("Sample", covariant=True)
_TORCH_HAS_IN_ORDER = "in_order" in (data.DataLoader.__init__.__kwdefaults__ or {})


class DataLoader(OptionAttributes, torch_private.LoaderBase[Sample]):
    """torch's DataLoader with the same arguments, defaults and batches, and these more.

    Args:
        shuffle: also "blocks", which shuffles stored blocks, and then the samples within a moving window.
        shuffle_window: that window for each rank, in decoded bytes or as "4G". None: 1 GiB, or more for
            large blocks.
        repeats: repeated augmentation. Each chosen index comes so many times, on different ranks and with
            draws of its own. The epoch keeps its length.
        num_workers: also "auto", for the cores that this rank may use.
        threads: how many samples each worker reads at once, or the training process if there is none.
        prefetch_epochs: begin the next epoch before it is asked for. Needs `seed` and persistent workers.
        seed: makes the order and all random draws a function of (seed, epoch). None: as torch draws them.
        shard: True takes rank and world size from torch.distributed or the launcher; or (rank, world_size).
        tail: when sharded, "pad" gives all ranks equal steps and "exact" gives each sample once.
        on_error: for a sample that raises, crashes or hangs: "raise", "skip" or "replace".
        max_errors: how many samples may be skipped or replaced in one epoch.
        retries: further attempts at a sample whose worker died or hung, or that raised one of `retry_on`.
        retry_on: exception types that pass, as those of a network do.
        sample_timeout: seconds that one sample may take before its worker counts as hung.
        sizes: a size per sample, or a dict of such, for batches that are cut by `batch_budget`.
        batch_budget: the most that one batch may hold, or a dict with a budget for each size.
        budget_measure: "sum", or "padded" for count times largest; or a dict of those.
        equal_epochs: with a budget, give all epochs one length. None: under Lightning and Hugging Face's
            Trainer, which ask for the length once.
        max_memory: bytes for batches in flight. Default: a share of the memory limit.
        device: where tensors arrive.
        batch_transform: called on each batch in the training process, after the move to `device`.
        transform_on: where `augment`'s pipelines decode and run: "cpu", "gpu" for `device`, or "auto" for
            `device` as far as they can.
        snapshot_every_n_steps: how often a dataset or sampler is asked for its own `state_dict`. A resume
            goes through the steps since then again. 0 or None: never within an epoch.
        max_replay: the most samples of one worker's stream that are read again to get back to a place.
        trust_stream_state: go on from a stream's own state without checking that it gives the same batches.
    """

    __module__ = "batchwell"
    _own_order: Order | None = None  # also for a subclass that never calls `__init__`, as torchdata's
    _automatic_workers: int | None = None  # what num_workers="auto" came to
    _stream_copy: StreamCopy | None = None  # copies of the loader share it, as they share the stream

    def __init__(
        self,
        dataset: data.Dataset[Sample] | Any,
        batch_size: int | None = 1,
        shuffle: bool | Literal["blocks"] | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        shuffle_window: int | str | None = None,
        repeats: int = 1,
        shard: bool | tuple[int, int] = False,
        tail: Literal["pad", "exact"] = "pad",
        on_error: Literal["raise", "skip", "replace"] = "raise",
        max_errors: int | None = 100,
        retries: int = 2,
        sample_timeout: float | None = None,
        sizes: Any = None,
        batch_budget: float | Mapping[str, float] | None = None,
        budget_measure: str | Mapping[str, str] = "sum",
        equal_epochs: bool | None = None,
        max_memory: int | None = None,
        device: torch.device | str | int | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        transform_on: Literal["cpu", "gpu", "auto"] = "cpu",
        snapshot_every_n_steps: int | None = 1,
        max_replay: int | None = None,
        trust_stream_state: bool = False,
        threads: int = 1,
        retry_on: RetryOn = (),
        prefetch_epochs: bool = False,
    ) -> None:
        arguments = locals()
        options = Options(**{name: arguments[name] for name in NAMES})
        options = order_choice.with_shuffle(options, shuffle, sampler, batch_sampler)
        options.check(dataset)
        super().__init__(
            dataset,
            batch_size,
            shuffle,  # type: ignore[arg-type]  # torch takes "blocks" for True
            sampler,
            batch_sampler,
            resolve_workers(num_workers, dataset),
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **({"in_order": in_order} if _TORCH_HAS_IN_ORDER else {}),
        )
        self.in_order = in_order
        if isinstance(num_workers, str):
            self._automatic_workers = self.num_workers
        if prefetch_factor is None and self.num_workers:
            self.prefetch_factor = UNCHOSEN_PREFETCH
        self._configure(options)

    def with_options(self, **changes: Any) -> Self:
        """A loader like this one, in the same place, with some of batchwell's own options changed."""
        if unknown := set(changes) - set(NAMES):
            raise TypeError(f"with_options() takes {', '.join(NAMES)}, but not {', '.join(unknown)}")
        options = self._options.changed(self.dataset, **changes)
        if options.effective_seed is None and "seed" not in changes:  # it stays if it was only implied
            options = options.changed(self.dataset, seed=self._options.effective_seed)
        clone = copy.copy(self)
        clone._configure(options)
        if order_choice.shuffle_alike(options, self._options):
            clone._progress.state_loaded(self._progress.upcoming)
        else:
            clone._progress.epoch_chosen(self.next_epoch)
        return clone

    @property
    def last_batch(self) -> BatchInfo | None:
        """`.epoch`, `.step`, `.indices` and `.padding` of the batch that the newest iterator gave last."""
        return self._progress.now.last_batch

    @property
    def next_epoch(self) -> int:
        """The epoch that the next pass runs, or resumes."""
        return self._progress.now.next_epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Optional: a pass uses up its epoch once it has delivered a batch."""
        self._epochs.choose(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the newest iterator stands: plain values, and the own states of dataset and sampler."""
        return self._state_before(0)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from where `state` was taken."""
        saved_state.load(self._current_settings(), self._progress, state)

    def largest_batch(self) -> Any:
        """The batch that comes closest to `batch_budget`, to try the model on before training."""
        if not isinstance(self._own_order, BudgetedOrder):
            raise ValueError("largest_batch() needs sizes= and batch_budget=")
        options = self._options
        alone: DataLoader[Any] = DataLoader(
            self.dataset,
            batch_sampler=[self._own_order.largest_batch(self.next_epoch)],
            collate_fn=self.collate_fn,
            seed=options.effective_seed,
            **{
                name: getattr(options, name)
                for name in ("on_error", "device", "batch_transform", "transform_on")
            },
        )
        return next(iter(alone))

    def stats(self) -> Stats:
        """Counts, times and errors since the loader was made. It prints readably."""
        for iterator in list(self._iterators):
            iterator.crew.note_memory()
        return self._tally.summary(self.dataset, self.num_workers)

    def close(self) -> None:
        """Stop the workers of all iterators. The loader can be iterated again afterwards."""
        for iterator in list(self._iterators):
            iterator.close()
        self._forget_persistent_iterator()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __len__(self) -> int:
        if self._own_order is None or self._own_order is not self._current_order():
            return super().__len__()
        is_running = any(iterator.is_running for iterator in self._iterators)
        place = self._progress.place() if is_running else self._progress.upcoming  # budgeted epochs differ
        length = self._own_order.count_steps(place.epoch, place.position)
        self._watch.first_length = self._watch.first_length or length
        return length

    def __getstate__(self) -> dict[str, Any]:
        running = (LoaderIterator, weakref.WeakSet)
        state = {name: None if isinstance(value, running) else value for name, value in vars(self).items()}
        if self.prefetch_factor is UNCHOSEN_PREFETCH:
            state["prefetch_factor"] = None
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _iterators=weakref.WeakSet())
        if self.prefetch_factor is None and self.num_workers:
            self.prefetch_factor = UNCHOSEN_PREFETCH
        if "_ledger" in state:
            options, saved = first_release.take_apart(vars(self))
            self._option_names = frozenset(
                name for name in NAMES if state.get(name, ...) is getattr(options, name)
            )
            self._configure(options)
            self.load_state_dict({**saved, "identity": saved_state.identity_of(self._current_settings())})

    @property
    def _progress(self) -> Progress:
        return self._epochs.progress

    def _configure(self, options: Options) -> None:
        if options.sample_timeout is not None and not self.num_workers:
            warn("sample_timeout has no effect without workers.")
        self._adopt_options(options)
        self._epochs, self._tally = Epochs(), Tally()
        self._iterators: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self._own_order = order_choice.own_order(self, options)
        if self._own_order is not None:
            self._watch = OrderWatch(self._own_order)
            self._show_as_samplers(self._own_order)
        if options.equal_epochs and isinstance(self._own_order, BudgetedOrder):
            self._own_order.make_epochs_equal()
        order = self._current_order()
        if order is None:
            stream_epoch.watch(self.dataset)
        else:
            self._epochs.lead(order.sampler)
            order_choice.tell_sources(order)
            order_choice.warn_of_listed_shuffle(order)
        self._current_settings().check_options()
        hooks.loader_made(self)

    def _show_as_samplers(self, order: Order) -> None:
        sampler = samplers.sampler_for(order, self._epochs)
        vars(self)["sampler"] = sampler
        if self.batch_sampler is not None:
            vars(self)["batch_sampler"] = samplers.batch_sampler_for(sampler)
            vars(self).update(batch_size=order.dealing.batch_size, drop_last=order.dealing.drop_last)

    def _current_order(self) -> Order | None:
        return order_choice.current_order(self, self._own_order, self._options.effective_seed)

    def _current_settings(self) -> Settings:
        settings = Settings(
            options=self._options,
            order=self._current_order(),
            is_batched=self.batch_sampler is not None,
            stream_length=self._reported_stream_length(),
            **{name: getattr(self, name) for name in TORCH_ATTRIBUTES},
        )
        return settings.with_thread_workers_settled()

    def _settings_for_pass(self) -> Settings:
        settings = self._current_settings()
        settings.check()
        if self._own_order is not None:
            self._watch.before_pass(self._progress.now, is_in_use=settings.order is self._own_order)
        if settings.order is None and settings.seed is not None:
            warn_of_peek_at_stream(self.dataset, self._progress.now)
        return settings

    def _new_iterator(self) -> LoaderIterator:
        if self.num_workers:
            self.check_worker_number_rationality()
        if self._stream_copy is None or self._stream_copy.dataset is not self.dataset:
            self._stream_copy = StreamCopy(self.dataset)
        iterator = LoaderIterator(self, self._epochs, self._tally, self._stream_copy)
        self._iterators.add(iterator)
        return iterator

    def _state_before(self, steps: int) -> dict[str, Any]:
        """The state as it was before the last `steps` batches, which a framework has fetched but not used."""
        settings = self._current_settings()
        was_read_here = self.last_batch is not None and not settings.num_workers
        dataset_state = saved_state.state_of_dataset(settings, was_read_here)
        return saved_state.save(settings, self._progress.place(steps), dataset_state)


def is_batchwell_loader(candidate: object) -> TypeGuard[DataLoader[Any]]:
    """Accelerate's wrappers lie about their class, and under `batchwell run` torchdata's is a subclass."""
    return issubclass(type(candidate), DataLoader) and "_options" in vars(candidate)
