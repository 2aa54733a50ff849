"""`Resume`: from a Lightning checkpoint to loaders that stand where it has them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchwell.base.errors import warn
from batchwell.integrations import lightning_loop as loop
from batchwell.integrations import trainers
from batchwell.loader import mix
from batchwell.loader.dataloader import DataLoader, is_batchwell_loader
from batchwell.progress import state


class Resume:
    """Lives from the loading of a checkpoint until an epoch goes on from it."""

    def __init__(self, checkpoint: Mapping[str, Any]) -> None:
        self.states = states_in(checkpoint)
        epochs = checkpoint["loops"]["fit_loop"]["epoch_progress"]["total"]
        batches = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        self._was_epoch_counted = epochs["processed"] >= epochs["started"]
        self._was_batch_cut_short = batches["current"]["processed"] < batches["current"]["ready"]
        self._was_at_epoch_end = batches["is_last_batch"] and not self._was_batch_cut_short
        self._batches_done: int = batches["current"]["processed"]
        self._choices_after_loading: list[int] | None = None
        """None unless Lightning has loaded the states itself."""
        self._are_counts_mended = False

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> Resume | None:
        """None if it holds no state of ours."""
        formats = [each.get("format") for each in states_in(checkpoint) if isinstance(each, Mapping)]
        if state.FORMAT in formats or mix.FORMAT in formats:
            return cls(checkpoint)
        return None

    def note_what_lightning_loaded(self, trainer: Any) -> None:
        """If nothing moves the loaders from there, a stream need not find its place twice."""
        if not trainer.fit_loop._combined_loader_states_to_load:
            self._choices_after_loading = _choices(trainer)

    def mend_counts(self, trainer: Any) -> int:
        """Correct Lightning's counts where they lose batches. Returns the epochs that it counts twice."""
        if self._are_counts_mended:
            return 0
        self._are_counts_mended = True
        epoch_loop, epochs = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_progress
        if self._was_batch_cut_short:
            epoch_loop.batch_progress.is_last_batch = False  # that batch is still to come
        elif epoch_loop.restarted_on_train_batch_end and epoch_loop.batch_progress.is_last_batch:
            epoch_loop.batch_progress.reset_on_run()  # Lightning does so only if it knows the length
        # It may not count this epoch as started, and would take every later checkpoint for an epoch's end.
        for counts in (epochs.total, epochs.current):
            counts.ready = counts.started = counts.processed + 1
            counts.completed = counts.processed
        return int(self._was_epoch_counted and epoch_loop.batch_progress.current.ready > 0)

    def put_loaders_in_place(self, trainer: Any, epoch: int) -> bool:
        """Returns False if Lightning only winds the saved epoch up, so that this has to wait for the next."""
        fit_loop = trainer.fit_loop
        if loop.is_epoch_over(trainer):
            self._choices_after_loading, self._was_at_epoch_end = None, True
            return False
        fit_loop._combined_loader_states_to_load = []
        step = fit_loop.epoch_loop.batch_progress.current.ready
        if not step:
            self._begin_epoch(trainer, epoch)
            return True
        if self._choices_after_loading != _choices(trainer):
            for loader, own in self._pairs(trainer):
                loader.load_state_dict(own)
            _restart_fetcher(trainer)
        self._mark_finished_loaders(fit_loop._combined_loader, step)
        return True

    def _pairs(self, trainer: Any) -> list[tuple[Any, Any]]:
        loaders = loop.stateful_loaders(trainer)
        if len(loaders) != len(self.states):
            raise ValueError(
                f"Cannot resume: the checkpoint has {len(self.states)} loaders, and this run {len(loaders)}."
            )
        return list(zip(loaders, self.states, strict=True))

    def _begin_epoch(self, trainer: Any, epoch: int) -> None:
        if self._was_stopped_early(trainer):
            warn(
                f"The run was stopped after {self._batches_done} batches of an epoch, and Lightning begins a "
                "new one, so the rest is left out. A checkpoint from the end of a batch resumes exactly: use "
                "ModelCheckpoint's every_n_train_steps or train_time_interval."
            )
        for loader, own in self._pairs(trainer):
            if trainers.is_resumable(loader):
                loader.load_state_dict(own)
            if is_batchwell_loader(loader):
                _leave_saved_pass(loader)
                loop.tell_samplers(loader, epoch)
        _restart_fetcher(trainer)

    def _was_stopped_early(self, trainer: Any) -> bool:
        if self._was_at_epoch_end or not 0 < self._batches_done < trainer.num_training_batches:
            return False
        have_ended = [own["step"] == 0 for loader, own in self._pairs(trainer) if is_batchwell_loader(loader)]
        if trainer.fit_loop._combined_loader._mode == "min_size":
            return not any(have_ended)
        return not all(have_ended)

    def _mark_finished_loaders(self, combined: Any, step: int) -> None:
        """Of several loaders, a shorter one may have ended in this epoch already."""
        iterator, states = combined._iterator, iter(self.states)
        for number, loader in enumerate(combined.flattened):
            if not loop.has_state(loader):
                continue
            own = next(states)
            if isinstance(loader, mix.Mix) and loader.steps and own["step"] % loader.steps == 0:
                iterator.iterators[number] = iter(())  # its pass ends here, and a new one would go on
            if not is_batchwell_loader(loader) or own["step"] >= step:
                continue
            if combined._mode == "max_size_cycle":
                iterator._consumed[number] = True
            elif combined._mode == "max_size":
                iterator.iterators[number] = iter(())


def states_in(checkpoint: Mapping[str, Any]) -> list[Any]:
    """Those of the training loaders."""
    fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
    states: list[Any] = fit_loop.get("state_dict", {}).get("combined_loader", [])
    return states


def _choices(trainer: Any) -> list[int]:
    ours = filter(is_batchwell_loader, loop.stateful_loaders(trainer))
    return [loader._progress.now.choices for loader in ours]


def _restart_fetcher(trainer: Any) -> None:
    if loop.keeps_first_iterator(trainer):
        iter(trainer.fit_loop._data_fetcher)


def _leave_saved_pass(loader: DataLoader[Any]) -> None:
    """An epoch of Lightning's may end before a loader's pass does."""
    place = loader._progress.upcoming
    if place.step:
        loader._progress.state_loaded(place.start_of(place.epoch + 1))
