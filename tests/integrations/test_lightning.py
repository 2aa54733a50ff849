"""Every checkpoint of a Lightning run resumes to the batches of that run, and predictions are whole."""

import contextlib
import itertools
import logging
import pickle
import warnings
from importlib import metadata

import pytest
import torch
from torch.utils import data

from batchwell import BatchwellWarning, DataLoader, Mix
from tests.resumable import Buffered, Complete, CountingSampler, Stateless, ToldItsEpoch
from tests.support import Counter, Noise, torchrun, write_script

lightning = pytest.importorskip("lightning")
CombinedLoader = lightning.pytorch.utilities.CombinedLoader
pytestmark = pytest.mark.filterwarnings("ignore", "error::batchwell.BatchwellWarning")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(autouse=True)
def no_chatter(caplog):
    caplog.set_level(logging.ERROR, "lightning.pytorch")


def as_lists(batch):
    if isinstance(batch, list | tuple):
        return [as_lists(each) for each in batch]
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


class Model(lightning.LightningModule):
    def __init__(self, make_loader, estimates_steps=False):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
        self.train_dataloader, self.estimates_steps = make_loader, estimates_steps

    def training_step(self, batch, batch_idx):
        self.seen.append(as_lists(batch))
        return self.weight.sum()

    def validation_step(self, batch, batch_idx):
        pass

    def val_dataloader(self):
        return DataLoader(range(2))

    def predict_step(self, batch):
        return batch[0]

    def configure_optimizers(self):
        if self.estimates_steps:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


class SavesEverywhere(lightning.Callback):
    def __init__(self, folder):
        self.folder, self.steps_by_path = folder, {}

    def save(self, trainer, model, where):
        path = self.folder / f"{where}-{len(model.seen)}.ckpt"
        trainer.save_checkpoint(path)
        self.steps_by_path[path] = len(model.seen)

    def on_train_batch_end(self, trainer, model, *rest):
        self.save(trainer, model, "batch")

    def on_validation_end(self, trainer, model):
        self.save(trainer, model, "validation")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, model, "epoch")


def trainer_with(*callbacks, **options):
    return lightning.Trainer(
        callbacks=list(callbacks), enable_checkpointing=False, num_sanity_val_steps=0, **QUIET, **options
    )


class Sized(Complete):
    def __len__(self):
        return self.length


def shuffled(length, seed=0):
    return DataLoader(Noise(length), 2, True, seed=seed)


LOADERS = {
    "shuffled": lambda: shuffled(6),
    "stateful sampler": lambda: DataLoader(range(10), 4, sampler=CountingSampler(), seed=0),
    "sized stream": lambda: DataLoader(Sized(6), 2, seed=0),
    "stream": lambda: DataLoader(Complete(6), 2, seed=0),
    "stream with a buffer": lambda: DataLoader(Buffered(7), 3, seed=0),
    "stream without state": lambda: DataLoader(Stateless(6), 2, seed=0),
    "stream in a worker": lambda: DataLoader(ToldItsEpoch(6), 2, seed=0, num_workers=1),
    "cycling": lambda: [shuffled(10), shuffled(4, 1)],
    "cycling streams": lambda: [DataLoader(Complete(length), 2, seed=0) for length in (8, 3)],
    "longest": lambda: CombinedLoader([shuffled(8), shuffled(4, 1)], "max_size"),
    "shortest": lambda: CombinedLoader([shuffled(10), DataLoader(Complete(6), 2, seed=0)], "min_size"),
    "mix": lambda: Mix({"a": shuffled(4), "b": DataLoader(Complete(4), 2, seed=0)}, steps=3),
}


def check_every_checkpoint(folder, make_loader, estimates_steps=False, **options):
    whole, saver = Model(make_loader, estimates_steps), SavesEverywhere(folder)
    trainer_with(saver, **options).fit(whole)
    assert len(whole.seen) >= 5
    for path, steps in saver.steps_by_path.items():
        if steps < len(whole.seen) - 2:
            resumed = Model(make_loader, estimates_steps)
            trainer_with(**options).fit(resumed, ckpt_path=path, weights_only=True)
            assert resumed.seen == whole.seen[steps:], path.name


@pytest.mark.parametrize("name", LOADERS)
def test_every_checkpoint_resumes_exactly(tmp_path, name):
    check_every_checkpoint(tmp_path, LOADERS[name], max_epochs=3)


@pytest.mark.parametrize("name", ["shuffled", "stream", "cycling", "mix"])
@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 9},
        {"max_epochs": 4, "limit_train_batches": 2},
        {"max_steps": 9, "estimates_steps": True},
    ],
    ids=str,
)
def test_so_it_does_under_other_limits(tmp_path, name, options):
    check_every_checkpoint(tmp_path, LOADERS[name], **options)


def test_an_endless_mix_resumes_exactly(tmp_path):
    check_every_checkpoint(tmp_path, lambda: Mix({"a": shuffled(4), "b": shuffled(6, 1)}), max_steps=9)


@pytest.mark.parametrize("name", ["shuffled", "stream"])
@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_run_that_reached_max_steps_goes_on_as_a_longer_one(tmp_path, name, stop):
    whole, first, second = (Model(LOADERS[name]) for _ in range(3))
    trainer_with(max_steps=11).fit(whole)
    trainer = trainer_with(max_steps=stop)
    trainer.fit(first)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    trainer_with(max_steps=11).fit(second, ckpt_path=tmp_path / "last.ckpt")
    assert first.seen + second.seen == whole.seen


class Fails(Model):
    """Raises in the step that follows `steps` others."""

    def __init__(self, make_loader, steps):
        super().__init__(make_loader)
        self.steps = steps

    def training_step(self, batch, batch_idx):
        if len(self.seen) == self.steps:
            raise KeyError("on purpose")
        return super().training_step(batch, batch_idx)


class SavesLast(lightning.Callback):
    def __init__(self, path, hook):
        setattr(self, hook, lambda trainer, *rest: trainer.save_checkpoint(path))


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_exception"])
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 9}], ids=str)
@pytest.mark.parametrize("name", ["shuffled", "stream", "cycling"])
def test_a_run_that_fails_again_and_again_gives_each_batch_once(tmp_path, name, limit, hook):
    whole, path = Model(LOADERS[name]), tmp_path / "last.ckpt"
    trainer_with(**limit).fit(whole)
    for lengths in ([3, 1, 1], [2, 3], [5, 1], [0, 1] if hook == "on_exception" else [1]):
        seen = []
        path.unlink(missing_ok=True)
        for steps in [*lengths, None]:
            model = Fails(LOADERS[name], steps)
            with contextlib.suppress(KeyError):
                trainer_with(SavesLast(path, hook), **limit).fit(
                    model, ckpt_path=path if path.exists() else None
                )
            seen += model.seen
        assert seen == whole.seen, lengths


def test_a_stop_within_an_epoch_that_lightning_counts_as_done_gets_a_warning(tmp_path):
    trainer = trainer_with(max_steps=2)
    trainer.fit(Model(LOADERS["shuffled"]))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    with pytest.warns(BatchwellWarning, match="stopped after 2 batches.*the rest is left out"):
        trainer_with(max_epochs=2).fit(Model(LOADERS["shuffled"]), ckpt_path=tmp_path / "last.ckpt")


@pytest.mark.parametrize("kind", [Stateless, ToldItsEpoch])
def test_a_stream_that_is_set_up_for_each_epoch_resumes_and_skips_no_epoch(tmp_path, kind):
    def make():
        return DataLoader(kind(6), 2, seed=0)

    check_every_checkpoint(tmp_path, make, max_epochs=3, reload_dataloaders_every_n_epochs=1)
    model, plain_loop = Model(make), make()
    trainer_with(max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(model)
    assert model.seen == as_lists([*plain_loop, *plain_loop, *plain_loop])


def test_a_checkpoint_of_version_1_from_an_epochs_end_loses_no_batch_of_a_stream(tmp_path):
    def make():
        return DataLoader(Counter(6), 2, seed=0)

    whole, saver, resumed = Model(make), SavesEverywhere(tmp_path), Model(make)
    trainer_with(saver, max_epochs=2).fit(whole)
    checkpoint = torch.load(tmp_path / "epoch-3.ckpt")
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0].update(version=1, streams=[])
    torch.save(checkpoint, tmp_path / "old.ckpt")
    trainer_with(max_epochs=2).fit(resumed, ckpt_path=tmp_path / "old.ckpt")
    assert resumed.seen == whole.seen[3:]


class Writer(lightning.pytorch.callbacks.BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")
        self.pairs = []

    def write_on_batch_end(self, trainer, model, prediction, indices, *rest):
        self.pairs.append((prediction.tolist(), indices))

    def write_on_epoch_end(self, trainer, model, predictions, indices):
        self.pairs += zip(as_lists(predictions), indices[0], strict=True)


@pytest.mark.parametrize(
    ("seed", "shard", "on_error"), itertools.product([None, 0], [False, True], ["skip", "replace"])
)
def test_predict_gives_every_sample_under_its_index(seed, shard, on_error):
    def run():
        dataset = Noise(9, [2, 3, 4], "raise")
        loader = DataLoader(dataset, 2, drop_last=True, seed=seed, shard=shard, on_error=on_error)
        return trainer_with(writer).predict(Model(None), loader)

    writer = Writer()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert set(torch.cat(run()).tolist()) == {0, 1, 5, 6, 7, 8}
    assert len(writer.pairs) >= 8
    assert all(samples == indices for samples, indices in writer.pairs)


def test_the_callback_comes_from_an_entry_point_and_leaves_other_loaders_alone(tmp_path):
    (entry,) = metadata.entry_points(group="lightning.pytorch.callbacks_factory", name="batchwell")
    kind = type(entry.load()())
    model = Model(lambda: data.DataLoader(range(4), 2))
    trainer = trainer_with(max_epochs=1)
    assert [type(each) for each in pickle.loads(pickle.dumps(trainer.callbacks))] == [kind]
    trainer.fit(model)
    trainer.save_checkpoint(tmp_path / "torch.ckpt")
    assert b"batchwell" not in (tmp_path / "torch.ckpt").read_bytes().lower()


def test_fabric_resumes_within_a_later_epoch(tmp_path):
    def train(resumes):
        fabric = lightning.Fabric(accelerator="cpu")
        state, seen = {"loader": fabric.setup_dataloaders(shuffled(8)), "epoch": 0}, []
        if resumes:
            fabric.load(tmp_path / "run.ckpt", state)
        for epoch in range(state["epoch"], 3):
            for batch in state["loader"]:
                seen.append(as_lists(batch))
                if not resumes and len(seen) == 6:
                    fabric.save(tmp_path / "run.ckpt", {**state, "epoch": epoch})
        return seen

    assert train(resumes=False)[6:] == train(resumes=True)


def test_two_ranks_each_resume_their_own_stream(tmp_path):
    code = """
        import pathlib, torch, lightning, batchwell
        from tests.integrations.test_lightning import *

        class OfRank(Buffered):
            def values(self):
                return (100 * torch.distributed.get_rank() + value for value in super().values())

        def make():
            return DataLoader(OfRank(7), 3, seed=0)

        ranks = dict(devices=2, strategy="ddp")
        check_every_checkpoint(pathlib.Path(), make, max_epochs=2, **ranks)

        rank, writer = torch.distributed.get_rank(), Writer()
        for options in ({"seed": 0}, {"shard": True}):
            loader = DataLoader(Noise(9), 2, drop_last=True, **options)
            predicted = trainer_with(writer, **ranks).predict(Model(None), loader)
            assert torch.cat(predicted).tolist() == list(range(rank, 9, 2))
        assert all(samples == indices for samples, indices in writer.pairs)

        fabric = lightning.Fabric(accelerator="cpu", **ranks)
        fabric.launch()
        for make_loader in (make, lambda: shuffled(16), lambda: DataLoader(range(16), 2, True)):
            whole, resumed = (fabric.setup_dataloaders(make_loader()) for _ in range(2))
            list(whole)
            batches = iter(whole)
            next(batches)
            fabric.save("fabric.ckpt", {"loader": whole})
            fabric.load("fabric.ckpt", {"loader": resumed})
            assert as_lists([*resumed, *resumed]) == as_lists([*batches, *whole])
    """
    torchrun(write_script(tmp_path, code), cwd=tmp_path)
