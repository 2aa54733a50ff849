"""Exceptions name their sample; skipping and replacing are deterministic and never silent."""

import json
import subprocess

import pytest
from torch.utils.data import SubsetRandomSampler

from batchwell import BatchwellWarning, DataLoader, Indexed
from tests.support import BatchedNoise, Noise, assert_same, indices_of

pytestmark = pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")


class Picky(Exception):
    def __init__(self, path, code):
        super().__init__(f"{path} has code {code}")
        self.code = code


class Raises(Noise):
    def __getitem__(self, index):
        if index == 5:
            raise self.how
        return index


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("make", "attribute"),
    [
        (lambda: KeyError("label"), None),
        (lambda: Picky("a.png", 7), "code"),
        (lambda: FileNotFoundError(2, "No such file", "a.png"), "filename"),
        (lambda: json.JSONDecodeError("Expecting value", "{", 1), "pos"),
        (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"), "start"),
        (lambda: ModuleNotFoundError("No module named 'x'"), None),
        (lambda: subprocess.CalledProcessError(3, "ffmpeg"), "returncode"),
    ],
)
def test_an_exception_keeps_its_type_and_gains_its_sample(workers, make, attribute):
    batches, original = iter(DataLoader(Raises(12, how=make()), 4, num_workers=workers)), make()
    next(batches)
    with pytest.raises(Exception) as caught:
        next(batches)
    assert caught.type is type(original)
    told = str(caught.value) + "".join(getattr(caught.value, "__notes__", [str(caught.value.__cause__)]))
    assert "sample 5 (noise/5.bin)" in told
    assert str(original) in told
    assert not workers or "raise self.how" in told
    assert attribute is None or getattr(caught.value, attribute) == getattr(original, attribute)
    assert next(batches).tolist() == [8, 9, 10, 11]


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_in_a_dataset_does_not_end_the_epoch_quietly(workers):
    with pytest.raises(RuntimeError, match=r"(?s)StopIteration.*sample 5"):
        list(DataLoader(Raises(12, how=StopIteration()), 4, num_workers=workers))


def test_an_exception_in_worker_init_fn_arrives():
    with pytest.raises(ZeroDivisionError, match="at start-up"):
        list(DataLoader(range(4), num_workers=1, worker_init_fn=lambda worker: 1 / worker))


@pytest.mark.parametrize("kind", [Noise, BatchedNoise])
@pytest.mark.parametrize(
    ("how", "workers", "listed"),
    [("raise", 0, "exception"), ("raise", 2, "exception"), ("segfault", 2, "crash"), ("sleep", 2, "hang")],
)
def test_skipping_leaves_out_exactly_the_bad_samples(kind, how, workers, listed):
    patience = {"sample_timeout": 1.5} if how == "sleep" else {}
    loader = DataLoader(kind(20, [5, 6], how), 4, num_workers=workers, on_error="skip", retries=0, **patience)
    with pytest.warns(BatchwellWarning, match=r"Skipped sample 6 \(noise/6.bin\)"):
        batches = list(loader)
    assert [batch[0].tolist() for batch in batches[:3]] == [[0, 1, 2, 3], [4, 7], [8, 9, 10, 11]]
    assert [(error.index, error.kind) for error in loader.stats().errors] == [(5, listed), (6, listed)]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("kind", [Noise, BatchedNoise])
def test_the_result_is_the_same_for_any_number_of_workers(on_error, kind):
    def run(workers):
        return list(
            DataLoader(
                kind(40, range(0, 40, 3), "raise"), 4, True, num_workers=workers, on_error=on_error, seed=2
            )
        )

    assert_same(run(2), run(0))


def test_a_replacement_is_the_same_whether_the_sample_raised_or_crashed():
    def run(how):
        loader = DataLoader(Indexed(Noise(20, [5], how)), 4, num_workers=1, on_error="replace", seed=2)
        return [(batch, loader.last_batch.indices) for batch in loader]

    raised = run("raise")
    assert_same(run("abort"), raised)
    assert raised[1][1] == raised[1][0][1].tolist()
    assert len(raised[1][1]) == 4
    assert 5 not in raised[1][1]


def test_replacements_come_only_from_what_the_sampler_allows():
    sampler = SubsetRandomSampler(range(10))
    loader = DataLoader(Noise(1000, range(5), "raise"), sampler=sampler, on_error="replace", seed=0)
    seen = indices_of(loader)
    assert len(seen) == 10
    assert set(seen) == set(range(5, 10))


def test_a_batch_without_good_samples_is_dropped_unless_other_ranks_wait_for_it():
    dataset = Noise(16, [0, 1, 2, 4, 6], "raise")
    assert indices_of(DataLoader(dataset, 2, on_error="skip"))[:3] == [3, 5, 7]
    sharded = DataLoader(dataset, 2, on_error="skip", shard=(0, 2))
    assert [sharded.last_batch.padding for _ in sharded] == [[True], [True], [False, False], [False, False]]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_max_errors_stops_the_run_and_counts_per_epoch(on_error):
    loader = DataLoader(Noise(200, [3, 9], "raise"), 4, on_error=on_error, max_errors=2, seed=0)
    assert [len(list(loader)) for _ in range(3)] == [50] * 3
    with pytest.raises(ValueError, match="bad sample number 6 of this epoch, and max_errors is 5"):
        list(DataLoader(Noise(20, range(20), "raise"), 4, num_workers=1, on_error=on_error, max_errors=5))


def test_replacing_ends_when_every_sample_is_bad():
    with pytest.raises(ValueError, match="bad sample"):
        list(DataLoader(Noise(5, range(5), "raise"), on_error="replace", max_errors=None))


def test_a_batch_that_will_not_collate_is_not_skipped():
    with pytest.raises(RuntimeError, match=r"in collate_fn \(samples 0, 1\)"):
        list(DataLoader([[1], [1, 2]], 2, on_error="skip"))
