"""Lightning Fabric, which shards a loader as Lightning does, and counts its epochs from 0 in every run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from batchwell.integrations import trainers
from batchwell.loader.dataloader import is_batchwell_loader

PACKAGES = ("lightning.fabric", "lightning_fabric")


def update_dataloader(original: Callable[..., Any], dataloader: Any, sampler: Any) -> Any:
    """Fabric makes a loader anew to shard it."""
    if is_batchwell_loader(dataloader):
        sampler = trainers.in_place_of_injected(dataloader, sampler)
    return original(dataloader, sampler)


def iterate(original: Callable[..., Any], wrapper: Any) -> Any:
    """After a resume, Fabric's count goes on from the loader's."""
    loader = wrapper._dataloader
    if is_batchwell_loader(loader) and loader._progress.upcoming.is_loaded:
        wrapper._num_iter_calls = loader.next_epoch
    return original(wrapper)


def save(
    original: Callable[..., Any], fabric: Any, path: Any, state: Any, *rest: Any, **keywords: Any
) -> Any:
    """Fabric writes only what rank 0 has."""
    loaders = {name: getattr(part, "_dataloader", part) for name, part in state.items()}
    ours = {name: loader for name, loader in loaders.items() if trainers.is_resumable(loader)}
    if ours:
        state = {**state, **{name: _Gathered(loader) for name, loader in ours.items()}}
    return original(fabric, path, state, *rest, **keywords)


class _Gathered:
    """Stands in for a loader while it is saved."""

    def __init__(self, loader: Any) -> None:
        self._state = trainers.state_for_all_ranks(loader.state_dict())
        self.load_state_dict = loader.load_state_dict

    def state_dict(self) -> dict[str, Any]:
        return self._state
