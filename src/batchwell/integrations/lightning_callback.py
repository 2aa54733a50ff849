"""The hooks of batchwell's Lightning callback. They do nothing where no loader is batchwell's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchwell.integrations import trainers
from batchwell.loader import mix
from batchwell.loader.dataloader import DataLoader, is_batchwell_loader
from batchwell.progress import state

_EXTRA_EPOCHS = "batchwell_extra_epochs"


class LoaderHooks:
    """Lightning saves only rank 0's state, counts a batch that it has fetched ahead, and may not load it."""

    def __init__(self) -> None:
        self._saved: list[Any] | None = None
        """The loaders' states from a checkpoint, until an epoch goes on from them."""
        self._choices_after_loading: list[int] | None = None
        """None unless Lightning has loaded those states itself."""
        self._unused_at_end = 0
        self._was_epoch_counted = False
        """Whether Lightning had counted the checkpoint's epoch as done."""
        self._extra_epochs = 0
        """With max_steps, Lightning counts such an epoch again. The loaders' epochs do not follow."""

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Keep the loaders' states, as Lightning may never load them."""
        saved = _states_in(checkpoint)
        is_ours = trainer.state.fn == "fit" and any(map(_is_our_state, saved))
        self._saved = saved if is_ours else None
        if is_ours:
            epochs = checkpoint["loops"]["fit_loop"]["epoch_progress"]["total"]
            self._was_epoch_counted = epochs["processed"] == epochs["started"]
            self._extra_epochs = checkpoint.get(_EXTRA_EPOCHS, 0)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Note whether Lightning has loaded them."""
        has_loaded = self._saved is not None and not trainer.fit_loop._combined_loader_states_to_load
        self._choices_after_loading = _choices(trainer) if has_loaded else None
        self._unused_at_end = 0

    def before_first_batch(self, trainer: Any) -> None:
        """Called in each epoch, when Lightning has settled its own counts and told the samplers."""
        if self._saved is not None:
            self._resume(trainer, self._saved)
        elif self._extra_epochs:
            for loader in filter(is_batchwell_loader, _stateful_loaders(trainer)):
                _tell_samplers(loader, self._epoch(trainer))

    def on_train_end(self, trainer: Any, module: Any) -> None:
        """For a checkpoint that is saved after `fit`."""
        self._unused_at_end = _unused_batches(trainer)  # the fetcher is about to forget

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Replace our loaders' states with those after the last batch that was trained on, of all ranks."""
        loaders = _stateful_loaders(trainer)
        states = _states_in(checkpoint)
        if not states or not any(map(trainers.is_resumable, loaders)):
            return
        if self._extra_epochs:
            checkpoint[_EXTRA_EPOCHS] = self._extra_epochs
        if self._saved is not None:
            states[:] = self._saved
            return
        unused = self._unused_at_end or _unused_batches(trainer)
        for number, loader in enumerate(loaders):
            if trainers.is_resumable(loader):
                own = loader._state_before(unused) if unused else states[number]
                states[number] = trainers.state_for_all_ranks(own)

    def on_predict_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Prediction writers get the sampler's indices, which are not the batch's if a sample was bad."""
        loop = trainer.predict_loop
        loader = loop._combined_loader.flattened[dataloader_idx]
        info = loader.last_batch if is_batchwell_loader(loader) else None
        if info is None or info.indices is None or info.step != batch_idx:
            return
        loop.current_batch_indices = info.indices
        if loop.epoch_batch_indices[dataloader_idx]:
            loop.epoch_batch_indices[dataloader_idx][-1] = info.indices

    def _epoch(self, trainer: Any) -> int:
        return int(trainer.fit_loop.epoch_progress.current.processed) - self._extra_epochs

    def _resume(self, trainer: Any, saved: list[Any]) -> None:
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        if epoch_loop.restarted_on_train_batch_end and epoch_loop.batch_progress.is_last_batch:
            epoch_loop.batch_progress.reset_on_run()  # Lightning does so only if it knows the length
        step = epoch_loop.batch_progress.current.ready
        if step and self._was_epoch_counted:
            self._extra_epochs += 1
        self._was_epoch_counted = False
        if _is_epoch_over(trainer):
            self._choices_after_loading = None
            return  # Lightning only winds the saved epoch up
        self._saved, fit_loop._combined_loader_states_to_load = None, []
        if step == 0 or self._choices_after_loading != _choices(trainer):
            _load(trainer, saved, new_epoch=None if step else self._epoch(trainer))
            if _reuses_first_iterator(trainer):
                iter(fit_loop._data_fetcher)
        if step:
            _mark_finished_loaders(fit_loop._combined_loader, saved, step)


def _states_in(checkpoint: dict[str, Any]) -> list[Any]:
    fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
    states: list[Any] = fit_loop.get("state_dict", {}).get("combined_loader", [])
    return states


def _is_our_state(saved: Any) -> bool:
    return isinstance(saved, Mapping) and saved.get("format") in (state.FORMAT, mix.FORMAT)


def _has_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _stateful_loaders(trainer: Any) -> list[Any]:
    """In the order of their states in a checkpoint."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(filter(_has_state, combined.flattened))


def _choices(trainer: Any) -> list[int]:
    return [each._progress.now.choices for each in _stateful_loaders(trainer) if is_batchwell_loader(each)]


def _is_epoch_over(trainer: Any) -> bool:
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return bool(progress.is_last_batch or progress.current.ready >= trainer.num_training_batches)


def _unused_batches(trainer: Any) -> int:
    """Fetched, and not yet trained on. What is left of an epoch that is over never will be."""
    fetcher, progress = trainer.fit_loop._data_fetcher, trainer.fit_loop.epoch_loop.batch_progress
    if fetcher is None or (_is_epoch_over(trainer) and progress.current.processed == progress.current.ready):
        return 0
    return max(int(fetcher.fetched - progress.current.processed), 0)


def _reuses_first_iterator(trainer: Any) -> bool:
    """Otherwise Lightning is about to call `iter()` itself."""
    fit_loop = trainer.fit_loop
    return bool(trainer.current_epoch == 0 or fit_loop.is_resuming or fit_loop.epoch_loop.restarting)


def _load(trainer: Any, saved: list[Any], new_epoch: int | None) -> None:
    """`new_epoch` is the one that begins, or None where the saved one goes on."""
    loaders = _stateful_loaders(trainer)
    if len(loaders) != len(saved):
        raise ValueError(
            f"Cannot resume: the checkpoint has {len(saved)} loaders, and this run {len(loaders)}."
        )
    for loader, own in zip(loaders, saved, strict=True):
        if new_epoch is None or trainers.is_resumable(loader):
            loader.load_state_dict(own)
        if new_epoch is not None and is_batchwell_loader(loader):
            _begin_new_pass(loader, new_epoch)


def _begin_new_pass(loader: DataLoader[Any], epoch: int) -> None:
    """As Lightning does at the start of an epoch, wherever the last one left this loader."""
    place = loader._progress.upcoming
    if place.step:
        loader._progress.state_loaded(place.start_of(place.epoch + 1))
    _tell_samplers(loader, epoch)


def _tell_samplers(loader: DataLoader[Any], epoch: int) -> None:
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]


def _mark_finished_loaders(combined: Any, saved: list[Any], step: int) -> None:
    """Of several loaders, a shorter one may have ended in this epoch already."""
    iterator, states = combined._iterator, iter(saved)
    for number, loader in enumerate(combined.flattened):
        own = next(states) if _has_state(loader) else None
        if own is None or not is_batchwell_loader(loader) or own["step"] >= step:
            continue
        if combined._mode == "max_size_cycle":
            iterator._consumed[number] = True
        elif combined._mode == "max_size":
            iterator.iterators[number] = iter(())
