"""Lightning's Trainer: sharding, and a callback that makes its checkpoints and predictions exact."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from batchwell.integrations import trainers
from batchwell.integrations.lightning_callback import LoaderHooks
from batchwell.loader.dataloader import is_batchwell_loader
from batchwell.loader.settings import resolve_workers

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def callback_for(package: str) -> LoaderHooks:
    """Each of Lightning's two packages takes only its own kind of Callback."""
    return _callback_class(package)()


# The entry points from which Lightning takes callbacks.
callback_for_lightning = functools.partial(callback_for, "lightning.pytorch")
callback_for_pytorch_lightning = functools.partial(callback_for, "pytorch_lightning")


def on_trainer_init(original: Callable[..., Any], connector: Any, *arguments: Any, **keywords: Any) -> None:
    """A batchwell that is on the path without being installed has no entry point."""
    original(connector, *arguments, **keywords)
    callbacks = connector.trainer.callbacks
    if not any(isinstance(each, LoaderHooks) for each in callbacks):
        package = next(each for each in PACKAGES if type(connector).__module__.startswith(each))
        callbacks.insert(0, callback_for(package))


def on_run_start(original: Callable[..., Any], epoch_loop: Any, fetcher: Any) -> None:
    """No hook of a callback lies between the choice of a resumed epoch and its first batch."""
    hooks = next((each for each in epoch_loop.trainer.callbacks if isinstance(each, LoaderHooks)), None)
    if hooks is not None:
        hooks.before_first_batch(epoch_loop.trainer)
    original(epoch_loop, fetcher)


def update_dataloader(original: Callable[..., Any], dataloader: Any, sampler: Any, mode: Any = None) -> Any:
    """Lightning makes a loader anew to shard it, and to predict."""
    if not is_batchwell_loader(dataloader):
        return original(dataloader, sampler, mode)
    if mode == "predict":
        sampler = trainers.in_place_of_injected(dataloader, sampler, drop_last=False, tail="exact")
    else:
        sampler = trainers.in_place_of_injected(dataloader, sampler)
    rebuilt = original(dataloader, sampler, mode)
    if mode == "predict" and isinstance(rebuilt.dataset, IterableDataset):
        vars(rebuilt)["drop_last"] = False
    rebuilt._tally = dataloader._tally  # the user asks their own loader for its `stats()`
    return rebuilt


def process_dataloader(
    original: Callable[..., Any], trainer: Any, trainer_fn: Any, stage: Any, dataloader: Any
) -> Any:
    """Every loader passes through here, before Lightning asks for its length."""
    if is_batchwell_loader(dataloader):
        _share_cores(dataloader)
    loader = original(trainer, trainer_fn, stage, dataloader)
    if not is_batchwell_loader(loader):
        return loader
    trainers.make_epochs_equal(loader)
    is_new = loader._progress.now.passes == 0 and loader._progress.now.choices == 0
    if stage == "train" and is_new and not hasattr(loader.sampler, "set_epoch"):
        loader._progress.epoch_chosen(trainer.current_epoch)  # Lightning tells only samplers
    return loader


def _share_cores(loader: Any) -> None:
    """Rank 0 may have chosen num_workers="auto" before Lightning started the other ranks."""
    if loader.num_workers == loader._automatic_workers:
        loader.num_workers = loader._automatic_workers = resolve_workers("auto", loader.dataset)


@functools.cache
def _callback_class(package: str) -> type[LoaderHooks]:
    base = importlib.import_module(package).Callback

    def reduce(self: LoaderHooks) -> tuple[Any, ...]:
        return callback_for, (package,), vars(self)

    return type("BatchwellCallback", (LoaderHooks, base), {"__reduce__": reduce, "__module__": __name__})
