"""`DataLoader`: torch's arguments and ours."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch.utils import data

from batchwell.base.errors import warn
from batchwell.libraries import torch_private
from batchwell.loader import choosing, hooks, ranks, resuming, samplers
from batchwell.loader.frameworks import WarnsWhenCopied, is_asked_by_trainer
from batchwell.loader.iterator import LoaderIterator
from batchwell.loader.ordering import Order
from batchwell.loader.progress import BatchInfo, Ledger, Place
from batchwell.loader.sampler_draws import sampler_chain
from batchwell.loader.settings import FIXED_OPTIONS, OUR_OPTIONS, check_options, resolve_workers
from batchwell.loader.stats import Stats, Tally

if TYPE_CHECKING:
    from typing_extensions import Self

Sample = TypeVar("Sample", covariant=True)
_TORCH_HAS_IN_ORDER = "in_order" in (data.DataLoader.__init__.__kwdefaults__ or {})


class DataLoader(torch_private.LoaderBase[Sample]):
    """torch's DataLoader with the same arguments, defaults and batches, and these more.

    Args:
        num_workers: also "auto", for the cores that this rank may use.
        seed: makes the order and all random draws a function of (seed, epoch). None: as torch draws them.
        shard: True takes rank and world size from torch.distributed or the launcher; or (rank, world_size).
        tail: when sharded, "pad" gives all ranks equal steps and "exact" gives each sample once.
        on_error: for a sample that raises, crashes or hangs: "raise", "skip" or "replace".
        max_errors: how many samples may be skipped or replaced in one epoch.
        retries: further attempts at a sample whose worker died or hung.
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
    """

    __module__ = "batchwell"
    timeout = WarnsWhenCopied()

    def __init__(
        self,
        dataset: data.Dataset[Sample] | Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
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
    ) -> None:
        arguments = locals()
        options = {name: arguments[name] for name in OUR_OPTIONS}
        check_options(dataset, options)
        super().__init__(
            dataset,
            batch_size,
            shuffle,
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
        # Public and under the arguments' names, as that is how frameworks copy a loader. A subclass that was
        # written for torch may use the same names for its own ends, so the loader itself reads `_options`.
        for name, value in options.items():
            if name not in vars(self) and not hasattr(type(self), name):
                vars(self)[name] = value
        self._first_length: int
        self._configure(options)

    def with_options(self, **changes: Any) -> Self:
        """A loader like this one, in the same place, with some of batchwell's own options changed."""
        if unknown := set(changes) - set(OUR_OPTIONS):
            raise TypeError(f"with_options() takes {', '.join(OUR_OPTIONS)}, but not {', '.join(unknown)}")
        options = {**self._options, **changes}
        check_options(self.dataset, options)
        clone = copy.copy(self)
        vars(clone).update(
            {name: changes[name] for name in changes if vars(self).get(name) is self._options[name]}
        )
        clone._configure(options)
        if clone._seed == self._seed:
            clone._ledger.begin_at(self._ledger.upcoming.copy())
        else:
            clone._ledger.adopt_epoch(self.next_epoch)
        return clone

    @property
    def last_batch(self) -> BatchInfo | None:
        """`.epoch`, `.step`, `.indices` and `.padding` of the batch that the newest iterator gave last."""
        return self._ledger.last_batch

    @property
    def next_epoch(self) -> int:
        """The epoch that the next pass runs, or resumes."""
        return self._ledger.upcoming.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Optional: a pass uses up its epoch once it has delivered a batch."""
        self._ledger.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the newest iterator stands. Small, the same on all ranks, and safe for `weights_only`."""
        return resuming.save(self, self._ledger, self._current_order(), self._seed)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from where `state` was taken."""
        resuming.load(self, self._ledger, self._current_order(), self._seed, state)

    def largest_batch(self) -> Any:
        """The batch that comes closest to `batch_budget`, to try the model on before training."""
        order = self._own_order
        if order is None or order.budget is None:
            raise ValueError("largest_batch() needs sizes= and batch_budget=")
        indices = order.budget.fullest(order.packing(self.next_epoch, order.budget.limits))
        names = ("on_error", "device", "batch_transform", "transform_on")
        options = {name: self._options[name] for name in names}
        alone: DataLoader[Any] = DataLoader(
            self.dataset, batch_sampler=[indices], collate_fn=self.collate_fn, seed=self._seed, **options
        )
        return next(iter(alone))

    def stats(self) -> Stats:
        """Counts, times and errors since the loader was made. It prints readably."""
        for iterator in list(self._iterators):
            iterator.note_memory()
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
        order = self._own_order
        is_fixed = order.budget and self._options["equal_epochs"] is None and is_asked_by_trainer()
        if is_fixed:
            order.make_epochs_equal()
        length = order.count_steps(self._place_for_length())
        if is_fixed and self._ledger.passes == 0 and self._first_length not in (0, length):
            warn(
                f"len(loader) was {self._first_length}, but under this trainer every epoch has {length} "
                "batches. If a schedule was built on the first figure, pass equal_epochs=True."
            )
            self._first_length = length
        self._first_length = self._first_length or length
        return length

    def __getstate__(self) -> dict[str, Any]:
        running = (LoaderIterator, weakref.WeakSet)
        return {name: None if isinstance(value, running) else value for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _iterators=weakref.WeakSet())

    def __setattr__(self, name: str, value: Any) -> None:
        # On a subclass these names may mean anything; on this class they are the options.
        if name in OUR_OPTIONS and type(self) is DataLoader and name in vars(self):
            if name in FIXED_OPTIONS:
                raise ValueError(f"{name} attribute should not be set after DataLoader is initialized")
            check_options(self.dataset, {**self._options, name: value})
            self._options[name] = value
        super().__setattr__(name, value)

    def _place_for_length(self) -> Place:
        """The running pass's while there is one; with a budget, epochs differ in length."""
        is_running = any(iterator.is_running for iterator in self._iterators)
        return self._ledger.current if is_running else self._ledger.upcoming

    def _new_iterator(self) -> LoaderIterator:
        if self.num_workers:
            self.check_worker_number_rationality()
        iterator = LoaderIterator(self, self._ledger, self._tally)
        self._iterators.add(iterator)
        return iterator

    def _configure(self, options: dict[str, Any]) -> None:
        if options["sample_timeout"] is not None and not self.num_workers:
            warn("sample_timeout has no effect without workers.")
        self._options = options
        self._ledger, self._tally = Ledger(), Tally()
        self._iterators: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self._name = ranks.name_for_all_ranks() if options["shard"] else ""
        self._seed = None if options["seed"] is None else int(options["seed"])
        if self._seed is None and (options["shard"] or options["sizes"] is not None):
            self._seed = 0
        self._first_length = 0
        self._own_order: Order | None = None
        if self._seed is not None and not isinstance(self.dataset, data.IterableDataset):
            self._own_order = choosing.own_order(self, options, self._seed)
        if (own := self._own_order) is not None:
            if options["equal_epochs"]:
                own.make_epochs_equal()
            exposed = samplers.expose(own, self._ledger)
            vars(self)["sampler"] = exposed
            if self.batch_sampler is not None:
                # torch's class where it gives the same batches, since frameworks know how to rebuild that.
                is_even = own.budget is None and own.batch_sampler is None
                batches = (data.BatchSampler if is_even else samplers.OrderBatches)(
                    exposed, own.batch_size or 1, own.drop_last
                )
                vars(self).update(batch_sampler=batches, batch_size=own.batch_size, drop_last=own.drop_last)
        if (order := self._current_order()) is not None:
            self._ledger.followers = [
                each for each in sampler_chain(order.source) if hasattr(each, "set_epoch")
            ][:1]
        hooks.loader_made(self)

    def _current_order(self) -> Order | None:
        return choosing.current_order(self, self._own_order, self._seed)

    def _order_for_pass(self) -> Order | None:
        order, own, ledger = self._current_order(), self._own_order, self._ledger
        last = ledger.newest_delivered
        if own and own.budget and last and last.step == self._first_length and not own.is_complete(last):
            ledger.newest_delivered = None
            warn(
                f"Epoch {last.epoch} was stopped after {last.step} batches, the first epoch's length, but "
                "had more. With batch_budget the length varies: ask len(loader) for each epoch, or pass "
                "equal_epochs=True."
            )
        if own is not None and (shard := own.shard).world_size > 1:
            facts = ", ".join(f"{name} {value}" for name, value in own.identity().items())
            if self._name:
                ranks.check_agreement(self._name, (shard.rank, shard.world_size), facts)
                self._name = ""  # once only: the dataset may grow later, on all ranks alike
            unfinished = ledger.left_unfinished and order is own and not own.is_complete(ledger.current)
            if unfinished and (own.shuffle or own.source is not None):
                warn(
                    f"The last pass stopped early, so this one is epoch {ledger.upcoming.epoch}. If only "
                    "some ranks looked at a batch, they now shuffle differently from the others. Call "
                    "loader.set_epoch(epoch) before each pass."
                )
        return order
