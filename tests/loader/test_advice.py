"""The advice of `stats()` names the cause of the wait, and an argument that would help."""

import os
import time

import pytest
import torch

from batchwell import DataLoader


class Working:
    def __init__(self, length, work):
        self.length, self.work = length, work

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.work(index)
        return index


def sleep(index):
    time.sleep(0.02)


def compute(index):
    end = time.thread_time() + 0.005
    while time.thread_time() < end:
        pass


def advice_after(loader, epochs=1):
    for _ in range(epochs):
        list(loader)
    return loader.stats().advice


@pytest.mark.parametrize("workers", [0, 2])
def test_samples_that_sleep_are_offered_threads(workers):
    assert "try threads=" in advice_after(DataLoader(Working(24, sleep), 4, num_workers=workers))


@pytest.mark.parametrize("workers", [0, 2])
def test_samples_that_compute_are_not(workers):
    loader = DataLoader(Working(24, compute), 4, num_workers=workers)
    assert "threads" not in advice_after(loader)
    assert loader.stats().blocked_seconds < loader.stats().read_seconds / 2


@pytest.mark.skipif(
    not os.path.exists("/proc/self/schedstat"), reason="only Linux tells the time in its queue"
)
def test_waiting_for_a_crowded_core_is_not_taken_for_waiting_on_a_disk():
    def compute_and_blink(index):
        compute(index)
        time.sleep(0.00001)

    def crowd_together(worker):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    loader = DataLoader(Working(96, compute_and_blink), 8, num_workers=4, worker_init_fn=crowd_together)
    assert "threads" not in advice_after(loader)
    assert loader.stats().blocked_seconds < loader.stats().read_seconds / 2


def test_a_stream_that_sleeps_is_offered_workers():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (sleep(n) or n for n in range(8))

    advice = advice_after(DataLoader(Stream(), 4))
    assert "if the stream splits itself by get_worker_info(), try num_workers=2" in advice


def test_stragglers_are_named_with_the_argument_that_holds_the_workers_back():
    dataset = Working(200, lambda index: time.sleep(1.5 * (index == 50)))
    advice = advice_after(DataLoader(dataset, 2, num_workers=2, prefetch_factor=2))
    assert "stragglers, such as sample 50" in advice
    assert "prefetch_factor" in advice


def test_short_epochs_are_offered_prefetch_epochs():
    loader = DataLoader(Working(4, sleep), 4, num_workers=1, seed=0, persistent_workers=True)
    assert "try prefetch_epochs=True" in advice_after(loader, epochs=12)


def test_pauses_before_retries_are_not_taken_for_slow_storage():
    failed = set()

    def fail_once(index):
        if index not in failed:
            failed.add(index)
            raise ConnectionError

    loader = DataLoader(Working(3, fail_once), retry_on=ConnectionError)
    list(loader)
    assert "pauses before 3 retries" in loader.stats().advice
