"""From a loader of torch's to one of ours."""

from __future__ import annotations

from typing import Any

from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler

from batchwell.loader.dataloader import DataLoader
from batchwell.loader.settings import UNCHOSEN_PREFETCH

_COPIED = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)


def from_torch(loader: Any, **options: Any) -> DataLoader[Any]:
    """A batchwell loader with the dataset, samplers and settings of torch's `loader`, plus `options`."""
    arguments = {name: getattr(loader, name) for name in _COPIED if hasattr(loader, name)}
    if loader.prefetch_factor == UNCHOSEN_PREFETCH:  # torch's loader does not tell its default from a choice
        arguments["prefetch_factor"] = None
    if isinstance(loader.dataset, IterableDataset):
        arguments.update(batch_size=loader.batch_size, drop_last=loader.drop_last)
    elif loader.batch_size is None and loader.batch_sampler is not None:
        arguments.update(batch_sampler=loader.batch_sampler)
    elif options.get("shuffle") == "blocks" and type(loader.sampler) in (RandomSampler, SequentialSampler):
        arguments.update(batch_size=loader.batch_size, drop_last=loader.drop_last)
    else:
        arguments.update(batch_size=loader.batch_size, drop_last=loader.drop_last, sampler=loader.sampler)
    return DataLoader(loader.dataset, **{**arguments, **options})
