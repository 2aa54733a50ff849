"""The own state of samplers and datasets is saved with the loader's, as is all else that matters."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from batchwell import BatchwellWarning, DataLoader
from tests.loader.test_streams import WORKERS, check_every_stop
from tests.resumable import CountingSampler, CountsReads, PositionSampler, endless, plain, stored
from tests.support import Noise

pytestmark = pytest.mark.filterwarnings("error::batchwell.BatchwellWarning", "ignore:Worker . .* died")


def as_torchdata_gives(steps, *arguments, **options):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    return plain(itertools.islice(endless(stateful.StatefulDataLoader(*arguments, **options)), steps))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kind", [CountingSampler, PositionSampler])
def test_a_samplers_state_resumes_within_and_between_epochs(kind, size, seed, workers):
    def make():
        return DataLoader(range(10), size, sampler=kind(), seed=seed, num_workers=workers)

    batches = check_every_stop(make, [2, 4, 5, 7] if workers else range(11), 14)
    assert batches == as_torchdata_gives(14, range(10), size, sampler=kind())


@pytest.mark.parametrize("seed", [None, 0])
def test_torchdatas_own_samplers_resume(seed):
    samplers = pytest.importorskip("torchdata.stateful_dataloader.sampler")

    def make(sampler):
        return lambda: DataLoader(range(10), 2, sampler=sampler(), seed=seed)

    check_every_stop(make(lambda: samplers.StatefulDistributedSampler(range(10), 1, 0)), range(11), 14)
    generator = torch.Generator()
    check_every_stop(
        make(lambda: samplers.RandomSampler(range(10), generator=generator.manual_seed(1))), [1, 3], 5
    )


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("workers", WORKERS)
def test_a_datasets_state_resumes_in_each_worker(workers, every):
    options = {**WORKERS[workers], "snapshot_every_n_steps": every}
    batches = check_every_stop(lambda: DataLoader(CountsReads(), 2, seed=0, **options), [1, 4, 5, 8], 12)
    assert batches == as_torchdata_gives(12, CountsReads(), 2, **options)


def test_a_new_worker_gets_the_state_of_the_one_that_died(tmp_path):
    rough = DataLoader(CountsReads(7, tmp_path), 1, num_workers=2)
    assert plain(rough) == as_torchdata_gives(10, CountsReads(), 1, num_workers=2)
    assert rough.stats().restarts == 1


def test_a_datasets_state_for_other_workers_gets_a_warning():
    loader = DataLoader(CountsReads(), 2, num_workers=2, seed=0)
    next(iter(loader))
    with pytest.warns(BatchwellWarning, match="saved for 2 workers"):
        DataLoader(CountsReads(), 2, num_workers=1, seed=0).load_state_dict(loader.state_dict())


class DrawsFromNumpy(data.Sampler):
    def __iter__(self):
        return iter(np.random.permutation(20).tolist())


@pytest.mark.parametrize("stop", [3, 5, 10, 12])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "order",
    [
        lambda: {"shuffle": True},
        lambda: {"sampler": DrawsFromNumpy()},
        lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    ],
    ids=["torch", "numpy", "generator"],
)
def test_without_a_seed_a_script_that_is_run_again_repeats_no_epoch(order, trains, stop):
    seen, state = [], None
    for steps in (stop, stop, 40 - 2 * stop):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        loader = DataLoader(range(20), 4, **order())
        if state is not None:
            loader.load_state_dict(state)
        for batch in itertools.islice(endless(loader), steps):
            seen += batch.tolist()
            torch.rand(int(trains))
        state = stored(loader.state_dict())
    epochs = {tuple(seen[start : start + 20]) for start in range(0, 160, 20)}
    assert len(epochs) == 8
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)


def test_the_count_of_bad_samples_is_state():
    def make():
        return DataLoader(Noise(8, [0, 6], "raise"), 2, seed=0, on_error="skip", max_errors=1)

    loader, resumed = make(), make()
    with pytest.warns(BatchwellWarning, match="Skipped sample 0"):
        next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="bad sample number 2"):
        list(resumed)


class ShowsWorkersSeed(Noise):
    def __getitem__(self, index):
        return data.get_worker_info().seed


def test_persistent_workers_resume_with_the_seed_of_their_first_epoch():
    check_every_stop(lambda: DataLoader(ShowsWorkersSeed(4), 2, seed=0, **WORKERS["persistent"]), [2, 3], 6)


def torchdatas_distributed_sampler():
    samplers = pytest.importorskip("torchdata.stateful_dataloader.sampler")
    return samplers.StatefulDistributedSampler(range(10), 1, 0)


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("kind", [PositionSampler, torchdatas_distributed_sampler])
def test_a_samplers_state_resumes_after_an_epoch_that_was_left_early(kind, steps):
    loader, resumed = (DataLoader(range(10), 3, sampler=kind(), seed=0) for _ in range(2))
    list(itertools.islice(loader, steps))
    loader.set_epoch(1)
    resumed.load_state_dict(stored(loader.state_dict()))
    assert plain(resumed) == plain(loader)


@pytest.mark.parametrize(("every", "asks"), [(1, 10), (4, 3), (0, 1)])
def test_a_sampler_is_asked_for_its_state_only_as_often_as_the_option_says(every, asks):
    asked_at = set()

    class Watched(PositionSampler):
        def state_dict(self):
            asked_at.add((self.epoch, self.position))
            return super().state_dict()

    def make():
        return DataLoader(range(10), sampler=Watched(), seed=0, snapshot_every_n_steps=every)

    list(make())
    assert len(asked_at - {(0, 0)}) == asks
    check_every_stop(make, range(12), 14)


def cannot_save(self):
    raise NotImplementedError


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_cannot_give_its_state_is_read_with_a_warning(workers):
    kind = type("Unsaved", (CountsReads,), {"state_dict": cannot_save})
    loader = DataLoader(kind(), 2, num_workers=workers)
    with pytest.warns(BatchwellWarning, match="Unsaved.state_dict.* NotImplementedError"):
        batches = plain(loader)
        loader.state_dict()
    assert batches == plain(data.DataLoader(kind(), 2))


def test_a_sampler_that_cannot_give_its_state_is_used_with_a_warning():
    kind = type("Unsaved", (CountingSampler,), {"state_dict": cannot_save})
    with pytest.warns(BatchwellWarning, match="Unsaved.state_dict.* NotImplementedError"):
        batches = check_every_stop(lambda: DataLoader(range(10), 2, sampler=kind(), seed=0), [2], 5)
    assert batches == plain(data.DataLoader(range(10), 2, sampler=kind()))


def test_workers_that_follow_a_close_begin_from_the_trainers_copy():
    with DataLoader(CountsReads(), 2, **WORKERS["persistent"]) as loader:
        list(loader)
        loader.close()
        loader.dataset.reads = 70
        assert plain(loader) == plain(data.DataLoader(loader.dataset, 2, num_workers=2))
