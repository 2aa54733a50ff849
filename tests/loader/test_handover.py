"""`device=`, `batch_transform=`, `max_memory=` and `stats()`."""

import collections
import dataclasses
import time

import numpy as np
import pytest
import torch

import batchwell
from batchwell import DataLoader, Indexed
from batchwell.base.source import Source
from batchwell.workers.scheduling import allowance
from tests.stand_in_gpu import needs_cuda
from tests.support import Noise, assert_same, wait_until

Pair = collections.namedtuple("Pair", "tensor array")


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    content: object


def nested(samples):
    values = torch.tensor(samples)[:, None].repeat(1, 20_000)
    return {"pair": Pair(values, np.array(samples)), "box": [Box(values.T[:3])], "name": "text"}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("device", ["meta", "cpu", pytest.param("cuda", marks=needs_cuda)])
def test_tensors_arrive_on_the_device_and_arrays_stay(workers, device):
    loader = DataLoader(range(200), 2, num_workers=workers, collate_fn=nested, device=device)
    for step, batch in enumerate(list(loader)):
        moved, expected = [batch["pair"].tensor, batch["box"][0].content], nested([2 * step, 2 * step + 1])
        assert [tensor.device.type for tensor in moved] == [device] * 2
        assert_same([batch["pair"].array, batch["name"]], [expected["pair"].array, "text"])
        if device != "meta":
            assert_same(
                [tensor.cpu() for tensor in moved], [expected["pair"].tensor, expected["box"][0].content]
            )


@pytest.mark.parametrize("workers", [pytest.param(count, marks=needs_cuda) for count in (0, 2)])
def test_pin_memory_gives_torchs_pinned_memory(workers):
    batches = list(DataLoader(range(20), 2, num_workers=workers, collate_fn=nested, pin_memory=True))
    assert all(batch["pair"].tensor.is_pinned() for batch in batches)


def test_state_does_not_run_ahead_of_the_loop_when_copying_does():
    loader = DataLoader(range(40), 4, num_workers=2, device="cpu", seed=0)
    for step, _ in enumerate(loader):
        time.sleep(0.02)
        assert loader.last_batch.step == step
        assert loader.state_dict()["step"] == (step + 1) % 10


def test_batch_transform_runs_after_the_move_with_repeatable_draws():
    def run(workers):
        transform = lambda batch: (batch.device.type, batchwell.rng().random(), torch.rand(()).item())  # noqa: E731
        return list(
            DataLoader(range(12), 4, num_workers=workers, device="meta", batch_transform=transform, seed=1)
        )

    assert run(0) == run(2)
    assert len({value for batch in run(0) for value in batch}) == 7


class Logged:
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 12

    def __getitem__(self, index):
        (self.folder / str(index)).touch()
        return torch.zeros(1_000_000, dtype=torch.uint8)

    def reads(self):
        return len(list(self.folder.iterdir()))


@pytest.mark.parametrize(("max_memory", "ahead"), [(1, 1), (3_500_000, 3), (None, 8)])
def test_prefetching_shrinks_to_fit_max_memory(tmp_path, max_memory, ahead):
    dataset = Logged(tmp_path)
    batches = iter(DataLoader(dataset, num_workers=2, prefetch_factor=4, max_memory=max_memory))
    next(batches)
    wait_until(lambda: dataset.reads() >= 1 + ahead)
    time.sleep(0.3)
    assert dataset.reads() == 1 + ahead
    assert len(list(batches)) == 11


def test_nine_loaders_share_the_default_allowance(tmp_path, monkeypatch):
    monkeypatch.setattr(allowance, "memory_of_rank", lambda: 4 * 9 * 2_500_000)
    datasets = [Logged(tmp_path / str(number)) for number in range(9)]
    for dataset in datasets:
        dataset.folder.mkdir()
    iterators = [iter(DataLoader(dataset, num_workers=1, prefetch_factor=8)) for dataset in datasets]
    for _ in range(9):
        for batches in iterators:
            next(batches)
    time.sleep(0.3)
    assert max(dataset.reads() for dataset in datasets) <= 9 + 2


class Timed(Source):
    transform = staticmethod(lambda sample: time.sleep(0.02) or sample)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.6 if index == 7 else 0)
        return self._transformed(index)


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_tell_where_the_time_went(workers):
    loader = DataLoader(
        Timed(), 4, num_workers=workers, collate_fn=lambda samples: time.sleep(0.01) or samples
    )
    list(loader)
    stats = loader.stats()
    assert (stats.batches, stats.samples, stats.slowest[0].index, len(stats.worker_memory)) == (
        3,
        12,
        7,
        workers,
    )
    assert (
        min(
            stats.read_seconds / 0.6,
            stats.wait_seconds / 0.6,
            stats.transform_seconds / 0.24,
            stats.collate_seconds / 0.03,
        )
        >= 1
    )
    assert str(stats).splitlines()[-1].startswith("Training waits for data")
    assert stats.as_dict("data/")["data/samples"] == 12


class Whole(Source):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return np.full(9000, index)

    def read_batch(self, request):
        batch = request.empty((len(request.indices), 9000), np.int64)
        batch[:] = -request.indices[:, None]  # negative, to show which way it was read
        return torch.from_numpy(batch)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_source_fills_whole_batches_only_where_the_result_is_the_same(workers):
    class Changed(Whole):
        def __getitem__(self, index):
            return super().__getitem__(index) + 100

    def first(dataset, **options):
        values, indices = next(iter(DataLoader(Indexed(dataset), 2, num_workers=workers, **options)))
        return values[:, 0].tolist(), indices.tolist()

    assert first(torch.utils.data.Subset(Whole(), [5, 3])) == ([-5, -3], [0, 1])
    assert first(Whole(), collate_fn=lambda samples: torch.utils.data.default_collate(samples)) == (
        [0, 1],
        [0, 1],
    )
    assert first(Changed()) == ([100, 101], [0, 1])


def test_rng_advances_within_a_sample_and_follows_torchs_seed_outside_the_loader():
    class Twice(Noise):
        def __getitem__(self, index):
            return batchwell.rng() is batchwell.rng(), batchwell.rng().random() != batchwell.rng().random()

    assert next(iter(DataLoader(Twice(1), None))) == [True, True]
    draws = [(torch.manual_seed(0), batchwell.rng().random(), batchwell.rng().random())[1:] for _ in range(2)]
    assert draws[0] == draws[1]
    assert draws[0][0] != draws[0][1]
