"""Accelerate, which would rebuild any loader as a stock one. Loaders of other classes are not affected."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from batchwell.base.errors import BatchwellWarning, warn
from batchwell.integrations.stock import from_torch
from batchwell.loader.dataloader import DataLoader
from batchwell.loader.progress import Place
from batchwell.loader.ranks import InBlocks


def install() -> None:
    """Called once Accelerate is imported."""
    home = sys.modules.get("accelerate.data_loader")
    for name, ours in (("prepare_data_loader", _prepare), ("skip_first_batches", _skip)):
        theirs = getattr(home, name, None)
        if theirs is not None and not hasattr(theirs, "for_batchwell"):
            wrapper = _for_our_class(theirs, ours)
            for module in list(sys.modules.values()):  # some have imported it by name already
                if getattr(module, "__dict__", {}).get(name) is theirs:
                    setattr(module, name, wrapper)


class Prepared(DataLoader[Any]):
    """What Accelerate expects of a prepared loader, on top of the loader's own class."""

    use_stateful_dataloader = True  # so that save_state and load_state include it
    end_of_dataloader = False
    remainder = -1
    _steps_to_skip = 0

    @property
    def total_batch_size(self) -> int:
        order = self._current_order()
        return (self.batch_size or 1) * (1 if order is None else order.shard.world_size)

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return max(super().__len__() - self._steps_to_skip, 0)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        ledger, gradients = self._ledger, sys.modules["accelerate.state"].GradientState()
        if self._steps_to_skip and not (
            ledger.upcoming.is_loaded and ledger.upcoming.step == self._steps_to_skip
        ):
            ledger.begin_at(Place(self.next_epoch, steps_to_skip=self._steps_to_skip))
        elif not self._steps_to_skip and ledger.upcoming.is_loaded and ledger.upcoming.step:
            warn(
                f"The loader resumes by itself, after step {ledger.upcoming.step} of its epoch. "
                "If the loop also passes over that many batches, take that out."
            )
        for follower in (*ledger.followers, self.dataset):
            if hasattr(follower, "set_epoch"):
                follower.set_epoch(self.next_epoch)
        self.end_of_dataloader, self.remainder = False, -1
        gradients._add_dataloader(self)
        try:
            yield from self._knowing_the_last(super().__iter__())
        finally:
            gradients._remove_dataloader(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (type(self).__bases__[-1],), self.__getstate__()

    def _knowing_the_last(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Reads one batch ahead, while `state_dict` and `last_batch` stay with the one that is handed out."""
        ledger, end = self._ledger, object()
        for _ in range(ledger.current.steps_to_skip):  # an iterable dataset has no other way
            next(batches, None)

        def take() -> tuple[Any, Place, Any]:
            return next(batches, end), ledger.current.copy(), ledger.last_batch

        covered = ledger.current.done.count
        batch, place, info = take()
        while batch is not end:
            following = take()
            if following[0] is end:
                self.end_of_dataloader = True
                self.remainder = self._remainder(place.done.count - covered)
            else:
                ledger.current = place
            ledger.last_batch = info
            covered = place.done.count
            yield batch
            batch, place, info = following

    def _remainder(self, real_samples: int) -> int:
        """How many of the last step's gathered samples to keep; 0 for all of them."""
        order = self._current_order()
        if order is None or order.tail != "pad" or order.shard.world_size == 1:
            return 0
        is_even = order.batch_sampler is None and real_samples % order.shard.world_size == 0
        return 0 if is_even else real_samples


def _for_our_class(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def wrapper(dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        if not issubclass(type(dataloader), DataLoader):  # Accelerate's wrappers lie about __class__
            return theirs(dataloader, *arguments, **keywords)
        bound = inspect.signature(theirs).bind(dataloader, *arguments, **keywords)
        bound.apply_defaults()
        return ours(theirs, bound.arguments)

    wrapper.for_batchwell = True  # type: ignore[attr-defined]
    return wrapper


def _prepare(theirs: Callable[..., Any], given: dict[str, Any]) -> Any:
    loader = given["dataloader"]
    rank, world_size = _data_parallel_ranks(given)
    if world_size > 1 and (given["dispatch_batches"] or isinstance(loader.dataset, IterableDataset)):
        return _inside_their_wrapper(theirs, given)
    changes: dict[str, Any] = {}
    if given["put_on_device"] and loader._options["device"] is None:
        changes["device"] = given["device"]
    if given.get("data_seed") is not None and loader._options["seed"] is None:
        changes["seed"] = given["data_seed"]
    if world_size > 1:
        changes["shard"] = InBlocks((rank, world_size))
        changes.update({} if given["even_batches"] else {"tail": "exact"})
    prepared = loader.with_options(**changes)
    if given["split_batches"] and world_size > 1:
        if not loader.batch_size or loader.batch_size % world_size:
            raise ValueError(f"split_batches needs a batch_size that is a multiple of {world_size}")
        vars(prepared)["batch_size"] = prepared.batch_sampler.batch_size = loader.batch_size // world_size
    prepared.__class__ = _prepared_class(loader.__class__)
    return prepared


def _skip(theirs: Callable[..., Any], given: dict[str, Any]) -> Any:
    loader = given["dataloader"]
    view = copy.copy(loader)  # shares the loader's place and statistics
    view.__class__ = _prepared_class(loader.__class__)
    view._steps_to_skip = given["num_batches"]
    return view


def _inside_their_wrapper(theirs: Callable[..., Any], given: dict[str, Any]) -> Any:
    """Accelerate splits the stream between the ranks itself, and our loader produces it."""
    loader = given["dataloader"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", BatchwellWarning)  # the stock loader that it builds is never used
        wrapper = theirs(**given)
    stock = wrapper.base_dataloader
    wrapper.base_dataloader = (
        loader if stock.dataset is loader.dataset else from_torch(stock, **loader._options)
    )
    return wrapper


def _data_parallel_ranks(given: dict[str, Any]) -> tuple[int, int]:
    """Ranks that split one model between them get the same batches."""
    state = sys.modules["accelerate.state"].PartialState()
    rank = state.process_index if given["process_index"] is None else given["process_index"]
    world_size = state.num_processes if given["num_processes"] is None else given["num_processes"]
    mesh, together = given.get("torch_device_mesh"), 1
    for axis in ("tp", "cp"):
        together *= mesh[axis].size() if mesh and axis in mesh.mesh_dim_names else 1
    return rank // together, world_size // together


@functools.cache
def _prepared_class(kind: Any) -> Any:
    return kind if issubclass(kind, Prepared) else type(kind.__name__, (Prepared, kind), {})


def _blank(kind: type) -> Any:
    return object.__new__(_prepared_class(kind))
