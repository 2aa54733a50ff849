"""Ray Train, whose own `prepare_data_loader` would put a stock loader in our place."""

from __future__ import annotations

import importlib
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from batchwell.integrations.stock import from_torch
from batchwell.loader.dataloader import DataLoader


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
