"""Accelerate, which would rebuild any loader as a stock one. Loaders of other classes are not affected."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data

from batchwell.base.errors import warn
from batchwell.integrations.accelerate_batches import DealtBatches
from batchwell.integrations.accelerate_loader import LookAhead, Prepared, SkippedByWrapper, Skipping, mix_into
from batchwell.integrations.stock import from_torch
from batchwell.loader.dataloader import DataLoader, is_batchwell_loader
from batchwell.order.ranks import InBlocks

_Arguments = dict[str, Any]
"""Those of `prepare_data_loader`, by name."""


def prepare_data_loader(original: Callable[..., Any], dataloader: Any, *rest: Any, **keywords: Any) -> Any:
    """A sharded copy of our loader. Where Accelerate has to split the batches, its wrapper round ours."""
    if not is_batchwell_loader(dataloader):
        return original(dataloader, *rest, **keywords)
    bound = inspect.signature(original).bind(dataloader, *rest, **keywords)
    bound.apply_defaults()
    given = bound.arguments
    rank, world_size = _data_parallel_ranks(given)
    is_stream = isinstance(dataloader.dataset, data.IterableDataset)
    is_dispatched = given["dispatch_batches"]
    if is_dispatched is None:
        is_dispatched = is_stream and given["put_on_device"]
    if world_size > 1 and (is_dispatched or is_stream):
        return _with_ours_inside(original(**given), dataloader)
    prepared = _sharded(dataloader, given, rank, world_size)
    mix_into(prepared, Prepared)
    vars(prepared).update(
        _look_ahead=LookAhead(), _is_dispatched=is_dispatched, _drop_last=dataloader.drop_last
    )
    if given.get("use_seedable_sampler") and prepared._options.effective_seed is None:
        _make_seedable(prepared)
    return prepared


def skip_first_batches(original: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    """A view of our loader that begins after so many steps."""
    if is_batchwell_loader(dataloader):
        return _skipping(dataloader, num_batches)
    ours = getattr(dataloader, "base_dataloader", None)
    if not is_batchwell_loader(ours):
        return original(dataloader, num_batches)
    batches_in_a_step = 1
    if not getattr(dataloader, "split_batches", True):  # a dispatcher then takes one for each rank
        batches_in_a_step = dataloader.state.num_processes
    batches_to_skip = num_batches * batches_in_a_step
    wrapper = original(dataloader, 0)
    if not isinstance(ours.dataset, data.IterableDataset) and batches_to_skip < len(ours):
        wrapper.base_dataloader = _skipping(ours, batches_to_skip)
        return wrapper
    # A dispatcher fails on a loader that gives nothing, so the wrapper reads these batches and drops them.
    wrapper.skip_batches, wrapper.base_dataloader = num_batches, copy.copy(ours)
    mix_into(wrapper.base_dataloader, SkippedByWrapper)
    vars(wrapper.base_dataloader)["_least_batches"] = batches_to_skip - batches_in_a_step + 1
    return wrapper


def set_epoch_of_wrapper(original: Callable[..., Any], wrapper: Any, epoch: int) -> None:
    """A wrapper counts its epochs from 0 in every run, and tells only samplers and datasets."""
    ours = wrapper.base_dataloader
    if is_batchwell_loader(ours):
        if ours._progress.upcoming.is_loaded:
            epoch = max(epoch, ours.next_epoch)
        if epoch > ours.next_epoch:
            ours.set_epoch(epoch)
    original(wrapper, epoch)


def _sharded(loader: DataLoader[Any], given: _Arguments, rank: int, world_size: int) -> DataLoader[Any]:
    changes: dict[str, Any] = {}
    if given["put_on_device"] and loader._options.device is None:
        changes["device"] = given["device"]
    if given.get("data_seed") is not None and loader._options.seed is None:
        changes["seed"] = given["data_seed"]
    if world_size == 1:
        return loader.with_options(**changes)
    changes["shard"] = InBlocks((rank, world_size))
    if not given["even_batches"]:
        changes["tail"] = "exact"
    order = loader._current_order()
    assert order is not None
    has_own_batches = order.dealing.batch_size is None
    if has_own_batches and DealtBatches.can_deal(order.sampler):
        loader = copy.copy(loader)
        dealt = DealtBatches(order.sampler, world_size, given["split_batches"], given["even_batches"])
        vars(loader)["batch_sampler" if order.gives_batches else "sampler"] = dealt
        return loader.with_options(**changes)
    prepared = loader.with_options(**changes)
    if given["split_batches"]:
        if has_own_batches or (order.dealing.batch_size or 0) % world_size:
            raise ValueError(f"split_batches needs a batch_size that is a multiple of {world_size}")
        batches: Any = prepared.batch_sampler
        vars(prepared)["batch_size"] = batches.batch_size = batches.batch_size // world_size
    return prepared


def _make_seedable(loader: DataLoader[Any]) -> None:
    """Without a seed of ours, Trainer's resume relies on Accelerate's sampler to shuffle alike again."""
    sampler, batches = loader.sampler, loader.batch_sampler
    if type(sampler) is not data.RandomSampler or type(batches) is not data.BatchSampler:
        return
    kind = sys.modules["accelerate.data_loader"].SeedableRandomSampler
    generator = sampler.generator or torch.Generator()  # or it would appear only with the first pass
    seedable = kind(sampler.data_source, sampler.replacement, sampler._num_samples, generator)
    batches = data.BatchSampler(seedable, batches.batch_size, batches.drop_last)
    vars(loader).update(sampler=seedable, batch_sampler=batches, _replaced_sampler=sampler)
    loader._epochs.lead(seedable)


def _skipping(loader: DataLoader[Any], steps: int) -> DataLoader[Any]:
    view = copy.copy(loader)  # shares the loader's progress and statistics
    mix_into(view, Skipping)
    vars(view)["_steps_to_skip"] = steps
    return view


def _with_ours_inside(wrapper: Any, loader: DataLoader[Any]) -> Any:
    """Accelerate splits the batches between the ranks itself, and our loader makes them."""
    if wrapper.use_stateful_dataloader:
        wrapper.use_stateful_dataloader = False
        warn(
            "Accelerate's wrapper cannot save a loader that it splits between ranks, so save_state leaves "
            "this one out. Resume it with set_epoch and skip_first_batches."
        )
    stock = wrapper.base_dataloader
    is_same_data = stock.dataset is loader.dataset
    wrapper.base_dataloader = loader if is_same_data else from_torch(stock, **loader._options.as_keywords())
    return wrapper


def _data_parallel_ranks(given: _Arguments) -> tuple[int, int]:
    """Ranks that split one model between them get the same batches."""
    state = sys.modules["accelerate.state"].PartialState()
    rank = state.process_index if given["process_index"] is None else given["process_index"]
    world_size = state.num_processes if given["num_processes"] is None else given["num_processes"]
    mesh, together = given.get("torch_device_mesh"), 1
    for axis in ("tp", "cp"):
        if mesh and axis in mesh.mesh_dim_names:
            together *= mesh[axis].size()
    return rank // together, world_size // together
