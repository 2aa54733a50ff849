"""A changed option takes effect everywhere or is refused, and the trainer's generators are left alone."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data

from batchwell import DataLoader
from tests.resumable import plain
from tests.support import Noise


class Subclass(DataLoader):
    def __init__(self, *arguments, on_error="raise", **options):
        super().__init__(*arguments, on_error=on_error, **options)
        if on_error != "raise":
            self.on_error = on_error


def test_a_copy_has_its_own_options():
    loader = DataLoader(range(1, 3), 2)
    clone = copy.copy(loader)
    clone.batch_transform = torch.neg
    assert (plain(loader), plain(clone)) == ([[1, 2]], [[-1, -2]])


@pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
@pytest.mark.parametrize("kind", [DataLoader, Subclass])
def test_a_changed_option_reaches_persistent_workers(kind):
    with kind(
        Noise(4, [1], "raise"), 4, seed=0, on_error="skip", num_workers=1, persistent_workers=True
    ) as loader:
        assert next(iter(loader))[0].tolist() == [0, 2, 3]
        loader.on_error = "replace"
        indices = next(iter(loader))[0].tolist()
        assert indices == loader.last_batch.indices and len(indices) == 4
        loader.collate_fn, loader.num_workers = lambda samples: data.get_worker_info().num_workers, 2
        assert list(loader) == [2]


@pytest.mark.parametrize("kind", [DataLoader, Subclass])
@pytest.mark.parametrize(("name", "value"), [("seed", 1), ("shard", True), ("on_error", "ignore")])
def test_a_change_that_cannot_take_effect_is_refused(kind, name, value):
    loader = kind(range(4))
    with pytest.raises(ValueError, match=name):
        setattr(loader, name, value)
    assert getattr(loader, name) != value


class HoldsTheGlobalGenerators(data.Sampler):
    def __init__(self):
        self.torchs, self.numpys = torch.default_generator, np.random.mtrand._rand

    def __iter__(self):
        return iter(self.numpys.permutation(torch.randperm(8, generator=self.torchs).numpy()).tolist())


def test_a_sampler_that_holds_the_trainers_generators_leaves_their_draws_alone():
    def run(seed, loads):
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        batches = (
            plain(DataLoader(range(8), 2, sampler=HoldsTheGlobalGenerators(), seed=0)) if loads else None
        )
        return batches, (torch.rand(()).item(), np.random.rand(), random.random())

    assert run(1, loads=True)[1] == run(1, loads=False)[1]
    assert run(1, loads=True)[0] == run(2, loads=True)[0]


def stop(*arguments):
    raise StopIteration


class Stopping(data.IterableDataset):
    __iter__ = stop


class MovesItself:
    to = stop


@pytest.mark.parametrize(
    "options",
    [
        {"batch_transform": stop},
        {"collate_fn": stop},
        {"worker_init_fn": stop, "num_workers": 1},
        {"dataset": Stopping(), "num_workers": 1},
        {"collate_fn": lambda samples: MovesItself(), "device": "cpu"},
        {"sampler": type("Sampler", (), {"__iter__": stop})()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_stop_iteration_from_the_users_code_is_an_error(options):
    with pytest.raises(RuntimeError, match="StopIteration"):
        for _ in DataLoader(**{"dataset": range(4), **options}):
            pass


@pytest.mark.parametrize("workers", [0, 2])
def test_a_samplers_error_comes_after_the_batches_before_it(workers):
    batches = iter(
        DataLoader(range(9), 2, sampler=(4 // number for number in range(4, -1, -1)), num_workers=workers)
    )
    assert [next(batches).tolist(), next(batches).tolist()] == [[1, 1], [2, 4]]
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_asking_for_the_length_changes_no_epoch():
    def make():
        return DataLoader(range(300), shuffle=True, sizes=[1 + n % 90 for n in range(300)], batch_budget=160)

    asked = make()
    exec("len(asked)", {"__name__": "lightning.pytorch.loops", "asked": asked})
    assert plain(asked) == plain(make())


def test_asking_for_the_length_does_not_hide_the_epoch_from_a_sampler():
    class Shuffles(data.Sampler):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(random.Random(self.epoch).sample(range(20), 20))

    loader = DataLoader(range(20), sampler=Shuffles(), sizes=[1] * 20, batch_budget=20)
    for epoch in range(3):
        len(loader)
        loader.set_epoch(epoch)
        assert plain(loader) == [random.Random(epoch).sample(range(20), 20)]


@pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
def test_a_batch_with_a_skipped_sample_is_freed_at_once(no_cycle_collector):
    batch = next(iter(DataLoader(Noise(4, [1], "raise"), 4, on_error="skip")))
    alive = weakref.ref(batch[1])
    del batch
    assert alive() is None


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()
