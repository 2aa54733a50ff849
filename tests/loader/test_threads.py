"""`threads=`: several samples at once, with the batches and the errors of one thread."""

import itertools
import os
import random
import sqlite3
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.context import SpawnContext

import numpy as np
import pytest
import torch

import batchwell
from batchwell import BatchwellWarning, DataLoader, WorkerCrashed, WorkerHung
from tests import support
from tests.support import assert_same, count_ours, first_time, misbehave

either_side = pytest.mark.parametrize("workers", [0, 2])


class Draws:
    """Each sample is its index and two draws. They end out of order, and `bad` ones misbehave."""

    def __init__(self, length, bad=(), how="segfault", once=None):
        self.length, self.bad, self.how, self.once = length, bad, how, once

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        first = batchwell.rng().random()
        time.sleep(index * 7 % 5 / 1000)
        if index in self.bad and (self.once is None or first_time(self.once, index)):
            misbehave(self.how)
        return index, first, batchwell.rng().random()


class BatchedDraws(Draws):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Meeting:
    """No sample ends before `size` of them have begun."""

    def __init__(self, length, size):
        self.length, self.barrier = length, threading.Barrier(size)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.barrier.wait(60)
        return index


def mixing_collate(samples):
    return torch.utils.data.default_collate(samples), batchwell.rng().random(), random.random(), torch.rand(1)


@either_side
@pytest.mark.parametrize(
    ("dataset", "batch_size"), [(Draws(50), 8), (Draws(20), None), (BatchedDraws(30), 4)]
)
def test_batches_and_draws_are_those_of_one_thread(workers, dataset, batch_size):
    options = {"shuffle": True, "seed": 3, "collate_fn": mixing_collate if batch_size else None}
    plain = DataLoader(dataset, batch_size, **options)
    threaded = DataLoader(dataset, batch_size, num_workers=workers, threads=7, **options)
    before = random.getstate()
    for _ in range(2):
        assert_same(list(threaded), list(plain))
    assert random.getstate() == before


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batch_size", [1, 3, 24])
def test_that_many_samples_run_at_once_across_batches(workers, batch_size):
    loader = DataLoader(Meeting(48, 12), batch_size, num_workers=workers, threads=12)
    assert torch.cat(list(loader)).tolist() == list(range(48))


@either_side
def test_a_resume_and_a_pass_after_a_break_are_exact(workers):
    def make(**options):
        return DataLoader(Draws(60), 4, True, seed=1, **options)

    plain = make()
    first, second = list(plain), list(plain)
    threaded = make(num_workers=workers, threads=8, persistent_workers=workers > 0)
    list(itertools.islice(threaded, 3))
    resumed = make(num_workers=workers, threads=5)
    resumed.load_state_dict(threaded.state_dict())
    assert_same(list(resumed), first[3:])
    assert_same(list(threaded), second)


@either_side
@pytest.mark.parametrize(
    ("draw", "name"),
    [(random.random, "from random,"), (np.random.rand, "numpy.random"), (lambda: torch.rand(()), "torch")],
)
def test_draws_from_a_global_generator_are_warned_of_once(workers, draw, name):
    class Drawing(Draws):
        def __getitem__(self, index):
            return draw()

    with pytest.warns(BatchwellWarning, match=f"{name}.*will not repeat") as caught:
        list(DataLoader(Drawing(40), 4, num_workers=workers, threads=4, seed=0))
    assert count_ours(caught) == 1


@either_side
def test_the_draws_of_the_loop_and_the_sampler_are_not_taken_for_the_samples(workers, recwarn):
    class Lazy:
        def __iter__(self):
            return (random.randrange(40) for _ in range(40))

    for _ in DataLoader(Draws(40), 4, sampler=Lazy(), num_workers=workers, threads=4):
        torch.rand(3), np.random.rand(), random.random()
    assert count_ours(recwarn) == 0


@either_side
@pytest.mark.parametrize("kind", [Draws, BatchedDraws])
def test_an_exception_names_its_own_sample(workers, kind):
    batches = iter(DataLoader(kind(40, bad={13, 14}, how="raise"), 8, num_workers=workers, threads=16))
    next(batches)
    with pytest.raises(ValueError, match="on sample 13"):
        next(batches)
    assert next(batches)[0].tolist() == list(range(16, 24))


@pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
@pytest.mark.parametrize("how", ["segfault", "sys.exit", "sleep", "hold the GIL"])
def test_a_crash_or_a_hang_names_its_own_sample(how):
    is_hang = how in ("sleep", "hold the GIL")
    options = {"retries": 0, "sample_timeout": 1.5 if is_hang else None}
    loader = DataLoader(Draws(64, bad={21}, how=how), 8, num_workers=1, threads=16, **options)
    with pytest.raises(WorkerHung if is_hang else WorkerCrashed) as caught:
        list(loader)
    assert caught.value.index == 21
    assert "batchwell/transport" not in caught.value.stack
    assert how == "sys.exit" or "misbehave" in caught.value.stack


@pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
@pytest.mark.parametrize("kind", [Draws, BatchedDraws])
@pytest.mark.parametrize(("how", "on_error"), [("raise", "skip"), ("abort", "skip"), ("abort", "replace")])
def test_on_error_takes_the_bad_samples_and_no_others(kind, how, on_error):
    bad, options = {3, 4, 20, 39}, {"seed": 2, "on_error": on_error, "retries": 0}
    threaded = DataLoader(kind(40, bad, how), 8, num_workers=2, threads=12, **options)
    assert_same(list(threaded), list(DataLoader(kind(40, bad, "raise"), 8, **options)))
    assert {error.index for error in threaded.stats().errors} == bad


def test_a_death_that_does_not_repeat_costs_no_sample(tmp_path):
    dataset = Draws(64, bad={9, 40}, how="kill", once=tmp_path)
    with pytest.warns(BatchwellWarning, match="while its threads were reading"):
        batches = list(DataLoader(dataset, 8, num_workers=2, threads=16, seed=1))
    assert_same(batches, list(DataLoader(Draws(64), 8, seed=1)))


@pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
def test_a_dataset_that_crashes_only_under_threads_is_told_so():
    class Unsafe(Draws):
        inside = threading.Lock()

        def __getitem__(self, index):
            if not self.inside.acquire(blocking=False):
                os.abort()
            time.sleep(0.005)
            self.inside.release()
            return index

    with pytest.raises(WorkerCrashed, match="not safe for threads"):
        list(DataLoader(Unsafe(4000), 64, num_workers=1, threads=4, on_error="skip"))


def test_the_trainers_threads_end_with_the_pass():
    def ours():
        return [each for each in threading.enumerate() if each.name == "batchwell-reader"]

    earlier = ours()
    loader = DataLoader(Draws(400), 4, threads=6)
    batches = iter(loader)
    next(batches)
    assert len(set(ours()) - set(earlier)) == 6
    loader.close()
    assert set(ours()) <= set(earlier)


class Seeking:
    def __init__(self, path, is_lazy):
        self.path, self.file = path, None if is_lazy else open(path, "rb")  # noqa: SIM115

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.file = self.file or open(self.path, "rb")  # noqa: SIM115
        self.file.seek(index)
        return self.file.read(1)


@either_side
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_file_whose_offset_the_threads_would_share_is_refused_by_name(tmp_path, workers, is_lazy):
    (tmp_path / "bytes").write_bytes(bytes(range(64)))
    loader = DataLoader(
        Seeking(tmp_path / "bytes", is_lazy), 4, num_workers=workers, threads=4, on_error="skip"
    )
    with pytest.raises(ValueError, match=r"dataset\.file"):
        next(iter(loader))


def test_a_lock_beside_a_shared_file_turns_the_refusal_into_a_warning(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(64)))
    dataset = Seeking(tmp_path / "bytes", is_lazy=False)
    dataset.guard = threading.Lock()
    with pytest.warns(BatchwellWarning, match=r"dataset\.file.*unless dataset\.guard is held"):
        next(iter(DataLoader(dataset, 4, threads=4)))


def test_a_shared_sqlite_connection_is_refused_and_costs_no_sample():
    class Querying(Draws):
        database = sqlite3.connect(":memory:")

        def __getitem__(self, index):
            return self.database.execute("select ?", (index,)).fetchone()

    with pytest.raises(ValueError, match="share one sqlite3 connection"):
        next(iter(DataLoader(Querying(8), 4, threads=2, on_error="skip")))


def test_threads_take_the_grad_mode_of_the_loop():
    class Asking(Draws):
        def __getitem__(self, index):
            return torch.is_grad_enabled()

    with torch.no_grad():
        assert not any(DataLoader(Asking(8), None, threads=2))


def test_a_crash_has_its_stack_also_with_very_many_threads():
    loader = DataLoader(Draws(8, bad={3}), 8, num_workers=1, threads=128, retries=0)
    with warnings.catch_warnings(), pytest.raises(WorkerCrashed) as caught:
        warnings.simplefilter("ignore", BatchwellWarning)
        list(loader)
    assert "misbehave" in caught.value.stack


def test_the_trainers_threads_leave_torchs_count_of_threads_alone():
    def count_on_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    class Counting(Draws):
        def __getitem__(self, index):
            return torch.get_num_threads()

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    assert torch.cat(list(DataLoader(Counting(8), 2, threads=2))).tolist() == [1] * 8
    assert count_on_a_new_thread() == 2
    torch.set_num_threads(before)


def test_a_loader_that_forks_beside_running_threads_inherits_no_held_lock():
    class Guarded(Draws):
        lock = threading.Lock()

        def __getitem__(self, index):
            with self.lock:
                time.sleep(0.01)
            return index

    training = iter(DataLoader(Guarded(64), 8, threads=4))
    next(training)
    assert torch.cat(list(DataLoader(Guarded(8), 8, num_workers=1, timeout=20))).tolist() == list(range(8))
    assert len(list(training)) == 7


def test_what_threads_cannot_read_is_refused():
    class Stateful(Draws):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    with pytest.raises(ValueError, match="map-style"):
        DataLoader(support.Counter(4), threads=2)
    with pytest.raises(ValueError, match="Stateful has a state_dict"):
        DataLoader(Stateful(4), threads=2)
    with pytest.raises(ValueError, match="threads must be an int from 1 to 512"):
        DataLoader(Draws(4), threads=0)


class ThreadContext(SpawnContext):
    """Makes threads where torch expects processes."""

    class Process(threading.Thread):
        pid = None


def test_workers_that_are_threads_read_at_once_and_are_initialized():
    seen = []

    def init(worker):
        info = torch.utils.data.get_worker_info()
        seen.append((worker, info.id, info.num_workers, threading.current_thread().name))

    options = {"num_workers": 3, "multiprocessing_context": ThreadContext(), "timeout": 100}
    batches = iter(DataLoader(Meeting(12, 3), 2, worker_init_fn=init, **options))
    assert torch.cat(list(batches)).tolist() == list(range(12))
    assert seen == [(n, n, 3, "batchwell-reader") for n in range(3)]
    assert torch.utils.data.get_worker_info() is None
    stream = DataLoader(support.Counter(9), 3, **options)
    assert Counter(torch.cat([batch[0] for batch in stream]).tolist()) == Counter(range(9))
