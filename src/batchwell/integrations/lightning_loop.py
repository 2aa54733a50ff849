"""What has to be read out of Lightning's training loop."""

from __future__ import annotations

from typing import Any


def has_state(loader: object) -> bool:
    """Whether Lightning puts its state into checkpoints."""
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def stateful_loaders(trainer: Any) -> list[Any]:
    """In the order of their states in a checkpoint."""
    combined = trainer.fit_loop._combined_loader
    if combined is None:
        return []
    return list(filter(has_state, combined.flattened))


def is_epoch_over(trainer: Any) -> bool:
    """Whether Lightning will take no further batch in this epoch."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return bool(progress.is_last_batch or progress.current.ready >= trainer.num_training_batches)


def unused_batches(trainer: Any) -> int:
    """Fetched, and not yet trained on. What is left of an epoch that is over never will be."""
    fetcher, counts = trainer.fit_loop._data_fetcher, trainer.fit_loop.epoch_loop.batch_progress.current
    if fetcher is None or (is_epoch_over(trainer) and counts.processed == counts.ready):
        return 0
    return max(int(fetcher.fetched - counts.processed), 0)


def keeps_first_iterator(trainer: Any) -> bool:
    """Whether this epoch runs on the iterator from the loaders' set-up. If not, Lightning calls `iter()`."""
    fit_loop = trainer.fit_loop
    return bool(trainer.current_epoch == 0 or fit_loop.is_resuming or fit_loop.epoch_loop.restarting)


def tell_samplers(loader: Any, epoch: int) -> None:
    """As Lightning does before each epoch."""
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        set_epoch = getattr(sampler, "set_epoch", None)
        if set_epoch is not None:
            set_epoch(epoch)
