"""How far workers run ahead of the loop: past a straggler, and into the next epoch."""

import copy
import itertools
import multiprocessing
import os
import pickle
import random
import time

import pytest
import torch

from batchwell import BatchwellWarning, DataLoader
from tests.support import Noise, assert_same, wait_until


class HeldUp:
    """Sample 4 does not end before `wanted` others have, or `patience` seconds. It tells how many had."""

    def __init__(self, length, wanted, patience=60, size=1):
        self.length, self.wanted, self.patience, self.size = length, wanted, patience, size
        self.finished = multiprocessing.Value("i")

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        deadline = time.monotonic() + self.patience
        while index == 4 and self.finished.value < self.wanted and time.monotonic() < deadline:
            time.sleep(0.002)
        with self.finished.get_lock():
            self.finished.value += 1
            return index, self.finished.value - 1, self.who(), torch.zeros(self.size, dtype=torch.uint8)

    def who(self):
        return os.getpid()


@pytest.mark.parametrize("options", [{}, {"shuffle": False, "seed": 0}, {"threads": 2}, {"in_order": False}])
def test_the_other_workers_go_on_behind_a_straggler(options):
    samples = list(DataLoader(HeldUp(200, wanted=60), None, num_workers=4, **options))
    indices = [sample[0] for sample in samples]
    assert (indices if options.get("in_order", True) else sorted(indices)) == list(range(200))
    assert samples[indices.index(4)][1] >= 60


def test_a_copy_of_a_loader_does_not_take_the_default_prefetch_factor_for_a_choice():
    loader = DataLoader(range(4), num_workers=2)
    rebuilt = DataLoader(range(4), num_workers=2, prefetch_factor=loader.prefetch_factor)
    for each in (rebuilt, copy.copy(loader), pickle.loads(pickle.dumps(loader))):
        assert each.prefetch_factor == 2
        assert not each._current_settings().is_prefetch_chosen
    assert b"batchwell" not in pickle.dumps(loader.prefetch_factor)


@pytest.mark.parametrize(
    ("options", "most"), [({"prefetch_factor": 2}, 4 + 8), ({"max_memory": 30 * 100_000}, 4 + 30)]
)
def test_the_window_keeps_to_the_users_bounds(options, most):
    dataset = HeldUp(100, wanted=100, patience=0.5, size=100_000)
    samples = list(DataLoader(dataset, None, num_workers=4, **options))
    assert samples[4][1] < most


def test_a_dataset_that_asks_which_worker_it_is_in_keeps_torchs_turns():
    class Asking(HeldUp):
        def who(self):
            return torch.utils.data.get_worker_info().id

    samples = list(DataLoader(Asking(200, wanted=40), None, num_workers=4))
    assert [sample[2] for sample in samples] == [n % 4 for n in range(200)]


def test_with_a_worker_init_fn_a_straggler_changes_no_draw():
    class Drawing(HeldUp):
        def who(self):
            return torch.rand(()).item()

    def draws(kind, wanted):
        loader = kind(Drawing(100, wanted), None, num_workers=4, worker_init_fn=torch.manual_seed)
        return [sample[2] for sample in loader]

    assert draws(DataLoader, 30) == draws(torch.utils.data.DataLoader, 0)


@pytest.mark.parametrize("options", [{}, {"seed": 0}])
def test_a_sampler_that_the_loop_steers_is_drawn_as_far_ahead_as_by_torch(options):
    def lags(kind, **options):
        steps = []
        sampler = (len(steps) for _ in range(100))
        dataset = HeldUp(100, wanted=99, patience=0.2)
        for sample in kind(dataset, None, sampler=sampler, num_workers=2, **options):
            steps.append(sample[0])
        return steps

    assert lags(DataLoader, **options) == lags(torch.utils.data.DataLoader)


MODULES_GENERATOR = random.Random(0)


class DrawsFromModule(HeldUp):
    def who(self):
        return MODULES_GENERATOR.random()


class MakesGeneratorLate(HeldUp):
    generator = None

    def who(self):
        self.generator = self.generator or random.Random(0)
        return self.generator.random()


class DrawingCollate:
    def __init__(self):
        self.generator = random.Random(0)

    def __call__(self, sample):
        return *sample[:2], self.generator.random()


@pytest.mark.parametrize(
    ("kind", "collate", "name"),
    [
        (DrawsFromModule, None, "MODULES_GENERATOR"),
        (MakesGeneratorLate, None, "dataset.generator"),
        (HeldUp, DrawingCollate(), "collate_fn.generator"),
    ],
)
def test_a_straggler_changes_no_draw_of_a_held_generator(kind, collate, name):
    def draws(loader_class, patience):
        loader = loader_class(kind(300, 300, patience), None, num_workers=2, collate_fn=collate)
        return [sample[2] for sample in loader]

    with pytest.warns(BatchwellWarning, match=name):
        assert draws(DataLoader, 0.3) == draws(torch.utils.data.DataLoader, 0)


def test_behind_a_slow_sample_batches_go_to_whoever_is_free():
    class Steady(HeldUp):
        def __getitem__(self, index):
            time.sleep(0.02)
            return super().__getitem__(index)

    samples = list(DataLoader(Steady(60, wanted=40), None, num_workers=2))
    held_up = samples[4][2]
    assert any(sample[2] != held_up for sample in samples[4::2])


class Counted(Noise):
    def __init__(self, length, **options):
        super().__init__(length, **options)
        self.reads = multiprocessing.Value("i")

    def __getitem__(self, index):
        with self.reads.get_lock():
            self.reads.value += 1
        return super().__getitem__(index)


AHEAD = {"shuffle": True, "seed": 4, "num_workers": 2, "persistent_workers": True, "prefetch_epochs": True}


def plain(dataset, batch_size=4, **options):
    return DataLoader(dataset, batch_size, shuffle=True, seed=4, **options)


@pytest.mark.parametrize("length", [40, 6])
def test_the_next_epoch_is_begun_early_and_is_not_read_twice(length):
    dataset, reference = Counted(length), plain(Noise(length))
    loader = DataLoader(dataset, 4, prefetch_factor=2, **AHEAD)
    for epochs in (1, 2, 3):
        assert_same(list(loader), list(reference))
        expected = epochs * length + min(16, length)
        wait_until(lambda expected=expected: dataset.reads.value >= expected)
        assert dataset.reads.value == expected


@pytest.mark.parametrize(
    "options", [{}, {"shard": (1, 3)}, {"sizes": [1 + n % 7 for n in range(40)], "batch_budget": 12}]
)
def test_an_early_epoch_is_discarded_if_another_is_chosen(options):
    loader, reference = DataLoader(Noise(40), 4, **AHEAD, **options), plain(Noise(40), **options)
    for epoch, steps in [
        (0, None),
        (5, None),
        (6, None),
        (6, 2),
        (7, None),
        (8, len(reference) - 1),
        (9, None),
    ]:
        for each in (loader, reference):
            each.set_epoch(epoch)
        assert_same(list(itertools.islice(loader, steps)), list(itertools.islice(reference, steps)))


def test_saved_state_does_not_run_ahead():
    loader, reference = DataLoader(Noise(40), 4, **AHEAD), plain(Noise(40))
    calm = [*reference, *reference, *reference]
    list(itertools.islice(loader, 9))
    near_the_end = loader.state_dict()
    list(loader)
    resumed = plain(Noise(40))
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), calm[20:])
    loader.load_state_dict(near_the_end)
    assert_same([*loader, *loader], calm[9:20])


def test_an_early_batchs_failure_belongs_to_its_own_epoch():
    order = [torch.cat([batch[0] for batch in epoch]).tolist() for epoch in [plain(Noise(40))] * 2]
    bad = order[1][0]
    loader = DataLoader(Noise(40, bad={bad}, how="raise"), 4, on_error="replace", **AHEAD)
    reference = plain(Noise(40, bad={bad}, how="raise"), on_error="replace")
    with pytest.warns(BatchwellWarning):
        assert_same([*loader], [*reference])
    assert [error.epoch for error in loader.stats().errors] == [0]
    loader.on_error = "raise"
    with pytest.raises(ValueError, match=f"sample {bad} "):
        next(iter(loader))


@pytest.mark.parametrize(
    ("change", "lacking"),
    [
        ({"seed": None}, "seed="),
        ({"persistent_workers": False}, "persistent_workers=True"),
        ({"shuffle": None, "sampler": [0, 1]}, "own order"),
    ],
)
def test_prefetch_epochs_says_what_it_lacks(change, lacking):
    with pytest.raises(ValueError, match=f"prefetch_epochs needs .*{lacking}"):
        DataLoader(range(4), **AHEAD | change)
