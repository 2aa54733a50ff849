"""The hooks of batchwell's Lightning callback. They change no training where no loader is batchwell's."""

from __future__ import annotations

import weakref
from typing import Any

from batchwell.integrations import lightning_loop as loop
from batchwell.integrations import trainers
from batchwell.integrations.lightning_resume import Resume, states_in
from batchwell.loader.dataloader import is_batchwell_loader
from batchwell.memory.local_ranks import declare_local_ranks

_EXTRA_EPOCHS = "batchwell_extra_epochs"
_used_fetchers: weakref.WeakSet[Any] = weakref.WeakSet()


class LoaderHooks:
    """Lightning saves only rank 0's state, counts a batch that it has fetched ahead, and may not load it."""

    def __init__(self) -> None:
        self._resume: Resume | None = None
        self._unused_at_end = 0
        self._extra_epochs = 0
        """With max_steps, Lightning counts a checkpoint's finished epoch again. The loaders do not follow."""

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        """Lightning's own launchers do not say how many ranks share a machine."""
        declare_local_ranks(trainer.num_devices)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Keep the loaders' states, as Lightning may never load them."""
        if trainer.state.fn == "fit":
            self._resume = Resume.of(checkpoint)
            self._extra_epochs = checkpoint.get(_EXTRA_EPOCHS, 0)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """The last hook before Lightning tells the samplers of an epoch."""
        self._unused_at_end = 0
        if self._resume is not None:
            self._resume.note_what_lightning_loaded(trainer)

    def before_first_batch(self, trainer: Any) -> None:
        """Called in each epoch, when Lightning has settled its own counts and told the samplers."""
        if not any(map(trainers.is_resumable, loop.stateful_loaders(trainer))):
            return
        fetcher = trainer.fit_loop._data_fetcher
        is_fetcher_new = fetcher not in _used_fetchers
        _used_fetchers.add(fetcher)
        if self._resume is not None:
            self._extra_epochs += self._resume.mend_counts(trainer)
            if self._resume.put_loaders_in_place(trainer, self._epoch(trainer)):
                self._resume = None
            return
        if is_fetcher_new and not loop.keeps_first_iterator(trainer):
            _give_back_fetched_batches(trainer)
        if self._extra_epochs:
            for loader in filter(is_batchwell_loader, loop.stateful_loaders(trainer)):
                loop.tell_samplers(loader, self._epoch(trainer))

    def on_train_end(self, trainer: Any, module: Any) -> None:
        """For a checkpoint that is saved after `fit`, when the fetcher has forgotten."""
        self._unused_at_end = loop.unused_batches(trainer)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Replace our loaders' states with those after the last batch that was trained on, of all ranks."""
        loaders, states = loop.stateful_loaders(trainer), states_in(checkpoint)
        if not states or not any(map(trainers.is_resumable, loaders)):
            return
        if self._extra_epochs:
            checkpoint[_EXTRA_EPOCHS] = self._extra_epochs
        if self._resume is not None:
            states[:] = self._resume.states
            return
        unused = self._unused_at_end or loop.unused_batches(trainer)
        for number, loader in enumerate(loaders):
            if not trainers.is_resumable(loader):
                continue
            if unused:
                states[number] = loader._state_before(unused)
            if not trainer.interrupted:  # after an exception, the other ranks may never get here
                states[number] = trainers.state_for_all_ranks(states[number])

    def on_predict_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Prediction writers get the sampler's indices, which are not the batch's if a sample was bad."""
        predict_loop = trainer.predict_loop
        loader = predict_loop._combined_loader.flattened[dataloader_idx]
        if not is_batchwell_loader(loader):
            return
        info = loader.last_batch
        if info is None or info.indices is None or info.step != batch_idx:
            return
        predict_loop.current_batch_indices = info.indices
        if predict_loop.epoch_batch_indices[dataloader_idx]:
            predict_loop.epoch_batch_indices[dataloader_idx][-1] = info.indices

    def _epoch(self, trainer: Any) -> int:
        return int(trainer.current_epoch) - self._extra_epochs


def _give_back_fetched_batches(trainer: Any) -> None:
    """Lightning has fetched ahead from loaders that it has just set up, and is about to start them again."""
    fetched = trainer.fit_loop._data_fetcher.fetched
    for loader in loop.stateful_loaders(trainer):
        is_told_its_epoch = hasattr(getattr(loader, "sampler", None), "set_epoch")
        if fetched and trainers.is_resumable(loader) and not is_told_its_epoch:
            loader.load_state_dict(loader._state_before(fetched))
