"""Only a hang is a hang: not a suspended job, and not a slow wait after a restart."""

import logging
import multiprocessing
import multiprocessing.dummy
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from batchwell import DataLoader, WorkerHung
from batchwell.workers.processes import locks
from tests.support import Noise, first_time, misbehave, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
LIMIT = 3


class Gated:
    """Sample 2 says that it has begun, and ends a little after the gate has opened."""

    def __init__(self, folder):
        self.begun, self.gate = folder / "begun", folder / "gate"

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 2:
            self.begun.touch()
            wait_until(self.gate.exists)
            time.sleep(0.2)
        return index


class GatedStream(torch.utils.data.IterableDataset):
    def __init__(self, folder):
        self.samples = Gated(folder)

    def __iter__(self):
        return (self.samples[index] for index in range(6))


def train(folder, kind, is_in_step, options):
    os.setsid()
    loader, seen = DataLoader(kind(folder), None, num_workers=1, retries=0, **options), []
    for index in loader:
        seen.append(index)
        if index == 1:
            (folder / "delivered").touch()
            wait_until(lambda: not is_in_step or (folder / "gate").exists())
    assert (seen, loader.stats().restarts) == (list(range(6)), 0)


def test_a_suspension_longer_than_the_timeouts_changes_nothing(tmp_path):
    cases = [
        (Gated, False, {"sample_timeout": LIMIT, "on_error": "skip"}),
        (Gated, True, {"sample_timeout": LIMIT}),
        (Gated, False, {"timeout": LIMIT}),
        (GatedStream, False, {"sample_timeout": LIMIT}),
    ]
    jobs = {}
    try:
        for number, case in enumerate(cases):
            folder = tmp_path / str(number)
            folder.mkdir()
            job = multiprocessing.Process(target=train, args=(folder, *case))
            job.start()
            jobs[job] = folder
            wait_until((folder / "begun").exists)
            wait_until((folder / "delivered").exists)
            os.killpg(job.pid, signal.SIGSTOP)
        time.sleep(LIMIT + 0.5)
        for job, folder in jobs.items():
            (folder / "gate").touch()
            os.killpg(job.pid, signal.SIGCONT)
        for job in jobs:
            job.join(60)
        assert [job.exitcode for job in jobs] == [0] * len(cases)
    finally:
        for job in jobs:
            job.kill()


class Waiting:
    """Sample 1 kills its worker once. Sample 3 waits."""

    def __init__(self, folder, wait):
        self.folder, self.wait = folder, wait

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 1 and first_time(self.folder):
            misbehave("kill")
        if index == 3:
            self.wait()
        return index


@pytest.fixture
def third_notice(monkeypatch):
    """An event that is set when a stall on sample 3 has been logged three times, with its possible cause."""
    monkeypatch.setenv("BATCHWELL_STALL_SECONDS", "0.1")
    event, notices = multiprocessing.Event(), []

    def count(record):
        if "on sample 3" in record.getMessage() and "One possible cause" in record.getMessage():
            notices.append(record)
        if len(notices) == 3:
            event.set()

    logging.getLogger("batchwell").addFilter(count)
    yield event
    logging.getLogger("batchwell").removeFilter(count)


def test_a_wait_for_a_future_or_an_event_after_a_restart_is_waited_out(tmp_path, third_notice):
    def wait():
        with ThreadPoolExecutor(1) as threads:
            threads.submit(third_notice.wait).result()

    assert list(DataLoader(Waiting(tmp_path, wait), None, num_workers=1)) == [0, 1, 2, 3]


@pytest.mark.parametrize("holder", [multiprocessing.Process, multiprocessing.dummy.Process])
def test_a_lock_that_the_living_hold_through_a_restart_is_waited_for(tmp_path, third_notice, holder):
    lock, is_held = multiprocessing.Lock(), multiprocessing.Event()

    def hold():
        with lock:
            is_held.set()
            third_notice.wait(60)

    holding = holder(target=hold)
    holding.start()
    is_held.wait()
    assert list(DataLoader(Waiting(tmp_path, lock.acquire), None, num_workers=1)) == [0, 1, 2, 3]
    holding.join()


class Locking(Noise):
    def __getitem__(self, index):
        with self.lock:
            return super().__getitem__(index)


class Acquiring(Noise):
    def __getitem__(self, index):
        self.lock.acquire()
        sample = super().__getitem__(index)
        self.lock.release()
        return sample


@pytest.mark.parametrize(
    ("kind", "lock", "method", "workers"),
    [(Locking, "Lock", "fork", 2), (Acquiring, "RLock", "fork", 2), (Acquiring, "Lock", "spawn", 1)],
)
def test_a_lock_left_held_by_a_dead_worker_ends_in_an_error(
    tmp_path, monkeypatch, kind, lock, method, workers
):
    monkeypatch.setenv("BATCHWELL_STALL_SECONDS", "0.3")
    dataset = kind(100, [20], "kill", tmp_path)
    dataset.lock = getattr(multiprocessing.get_context(method), lock)()
    with pytest.raises(
        WorkerHung, match="It waits for a multiprocessing lock that a worker held when it died"
    ):
        list(DataLoader(dataset, 4, num_workers=workers, multiprocessing_context=method))


@pytest.mark.parametrize(("how", "has_proc"), [("kill", True), ("sleep", True), ("kill", False)])
def test_no_good_sample_is_skipped_for_a_lock_left_held(tmp_path, monkeypatch, how, has_proc):
    if not has_proc:
        monkeypatch.setattr(locks, "_shared_files", lambda pid: {})
    dataset = Locking(100, [20], how, tmp_path)
    dataset.lock = multiprocessing.Lock()
    loader = DataLoader(dataset, 4, num_workers=2, sample_timeout=1, retries=0, on_error="skip")
    with pytest.raises(WorkerHung, match="that lock stays held") as caught:
        list(loader)
    assert {error.index for error in loader.stats().errors} <= {20}
    assert ("One possible cause" in str(caught.value)) != has_proc
