"""Hugging Face's Trainer, which builds its loaders itself and hands each to its accelerator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from batchwell.integrations import trainers
from batchwell.integrations.stock import from_torch
from batchwell.loader.dataloader import DataLoader, is_batchwell_loader

Trainer = TypeVar("Trainer")
_FOR_TRAINING_ONLY = (
    "shuffle",
    "shuffle_window",
    "sizes",
    "batch_budget",
    "budget_measure",
    "equal_epochs",
    "on_error",
    "batch_transform",
    "repeats",
)


def use_in_trainer(trainer: Trainer, **options: Any) -> Trainer:
    """Make `trainer` load through batchwell. `options` are DataLoader's; the seed defaults to the trainer's.

    Evaluation and prediction get the same options, less those that would change which samples they see.
    """
    target: Any = trainer
    if getattr(target.args, "train_sampling_strategy", None) == "batch_rebalance":
        raise ValueError(
            'train_sampling_strategy="batch_rebalance" is not supported; use sizes= and batch_budget='
        )
    data_seed = target.args.data_seed
    options = {"seed": target.args.seed if data_seed is None else data_seed, **options}
    for_evaluation = {name: value for name, value in options.items() if name not in _FOR_TRAINING_ONLY}
    for name in ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"):
        chosen = options if name == "get_train_dataloader" else for_evaluation
        setattr(target, name, _converting(target, getattr(target, name), chosen))
    return trainer


def set_initial_training_values(
    original: Callable[..., Any], trainer: Any, args: Any, dataloader: Any, *rest: Any, **keywords: Any
) -> Any:
    """Here the Trainer asks for the length, once for all epochs."""
    loader = getattr(dataloader, "base_dataloader", dataloader)
    if is_batchwell_loader(loader):
        trainers.make_epochs_equal(loader)
    return original(trainer, args, dataloader, *rest, **keywords)


def _converting(trainer: Any, make_loader: Any, options: dict[str, Any]) -> Any:
    def make(*arguments: Any, **keywords: Any) -> Any:
        accelerator = trainer.accelerator
        prepare = accelerator.prepare_data_loader

        def prepare_ours(loader: Any, *rest: Any, **more: Any) -> Any:
            return prepare(
                loader if isinstance(loader, DataLoader) else from_torch(loader, **options), *rest, **more
            )

        accelerator.prepare_data_loader = prepare_ours
        try:
            loader = make_loader(*arguments, **keywords)
        finally:
            del accelerator.prepare_data_loader
        if not isinstance(loader, DataLoader):
            raise TypeError(
                f"{make_loader.__qualname__} does not prepare its loader; build a batchwell loader in it"
            )
        return loader

    return make
