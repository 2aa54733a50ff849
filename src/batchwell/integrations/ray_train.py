"""Ray Train, whose own `prepare_data_loader` would put a stock loader in our place."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from batchwell.base.errors import warn
from batchwell.integrations.stock import from_torch
from batchwell.loader.dataloader import DataLoader, is_batchwell_loader


def prepare_for_ray(loader: Any, move_to_device: bool = True) -> DataLoader[Any]:
    """In place of `ray.train.torch.prepare_data_loader`: `loader`, sharded and on this worker's device."""
    context = importlib.import_module("ray.train").get_context()
    ours = loader if isinstance(loader, DataLoader) else from_torch(loader)
    changes: dict[str, Any] = {}
    if not isinstance(ours.dataset, IterableDataset) and not isinstance(ours.sampler, DistributedSampler):
        changes["shard"] = (context.get_world_rank(), context.get_world_size())
    if move_to_device:
        changes["device"] = importlib.import_module("ray.train.torch").get_device()
    return ours.with_options(**changes)


def prepare_data_loader(original: Callable[..., Any], data_loader: Any, *rest: Any, **keywords: Any) -> Any:
    """Warn if Ray's own function has dropped our loader."""
    prepared = original(data_loader, *rest, **keywords)
    if is_batchwell_loader(data_loader) and not is_batchwell_loader(
        getattr(prepared, "_dataloader", prepared)
    ):
        warn(
            "Ray Train has replaced batchwell's loader with torch's, which loses its options. "
            "Use batchwell.integrations.prepare_for_ray(loader) instead."
        )
    return prepared
