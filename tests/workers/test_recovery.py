"""A dead or stuck worker is replaced, and the stream does not change."""

import logging
import os
import signal
import time
import warnings

import psutil
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate

from batchwell import BatchwellWarning, DataLoader, WorkerCrashed, WorkerHung
from batchwell.transport.channel import Channel
from tests.support import (
    ROOT,
    BatchedNoise,
    Counter,
    Noise,
    assert_same,
    count_ours,
    first_time,
    indices_of,
    misbehave,
    run_python,
    wait_until,
    write_script,
)

pytestmark = pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
SEEDED = {"batch_size": 8, "shuffle": True, "seed": 1}


def calm(length=100, kind=Noise):
    return list(DataLoader(kind(length), **SEEDED))


@pytest.mark.parametrize("how", ["segfault", "abort", "exit", "sys.exit", "kill"])
@pytest.mark.parametrize("kind", [Noise, BatchedNoise])
def test_a_death_costs_one_warning_and_nothing_else(tmp_path, how, kind):
    loader = DataLoader(kind(100, [57], how, tmp_path), num_workers=2, **SEEDED)
    with pytest.warns(BatchwellWarning, match="A new worker redoes its work") as caught:
        assert_same(list(loader), calm(kind=kind))
    assert (count_ours(caught), loader.stats().restarts, loader.stats().errors) == (1, 1, [])


def test_recovery_is_exact_without_a_seed_too(tmp_path):
    def run(dataset):
        torch.manual_seed(4)
        return list(DataLoader(dataset, 8, True, num_workers=2))

    assert_same(run(Noise(100, [3, 57, 58], "kill", tmp_path)), run(Noise(100)))


def test_a_spawned_replacement_gets_the_dataset_as_it_was(tmp_path):
    dataset = Noise(100, [57], "kill", tmp_path)
    batches = iter(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn", **SEEDED))
    dataset.bad, dataset.once = range(100), None
    assert_same(list(batches), calm())


def test_a_forked_replacement_gets_the_dataset_as_it_was():
    values, seen = list(range(60)), []
    loader = DataLoader(values, 2, num_workers=2)
    for step, batch in enumerate(loader):
        seen += batch.tolist()
        values[:] = [-1] * 60
        if step == 5:
            for pid in loader.stats().worker_memory:  # both at once, and idle or not
                os.kill(pid, signal.SIGKILL)
    assert (seen, loader.stats().restarts) == (list(range(60)), 2)


def test_losing_the_template_process_is_survived_and_said():
    loader = DataLoader(Noise(100), num_workers=2, prefetch_factor=2, **SEEDED)
    batches = iter(loader)
    seen = [next(batches), next(batches)]
    worker = psutil.Process(min(loader.stats().worker_memory))
    worker.parent().kill()
    worker.kill()
    with pytest.warns(BatchwellWarning, match="see the dataset as it is now"):
        assert_same([*seen, *batches], calm())


def test_deaths_at_start_up_and_in_collate_are_retried(tmp_path):
    def start(worker):
        if first_time(tmp_path, "start"):
            misbehave("kill")

    def collate(samples):
        if first_time(tmp_path, "collate"):
            misbehave("segfault")
        return default_collate(samples)

    loader = DataLoader(Noise(100), num_workers=2, worker_init_fn=start, collate_fn=collate, **SEEDED)
    assert_same(list(loader), calm())
    assert loader.stats().restarts == 2


def test_a_death_half_way_through_a_message_is_recovered(monkeypatch):
    monkeypatch.setenv("BATCHWELL_NO_MEMFD", "1")
    dataset = [torch.full((2_000_000,), index) for index in range(6)]
    loader = DataLoader(dataset, None, num_workers=1, retries=0)
    batches = iter(loader)
    first = next(batches)
    time.sleep(0.5)  # the worker is now blocked, with a part of the next batch in the socket
    os.kill(*loader.stats().worker_memory, signal.SIGKILL)
    assert_same([first, *batches], dataset)


def test_queued_tasks_are_not_charged_with_another_samples_deaths(tmp_path):
    dataset = Noise(100, range(0, 100, 7), "kill", tmp_path)
    assert_same(list(DataLoader(dataset, num_workers=1, prefetch_factor=8, retries=1, **SEEDED)), calm())


@pytest.mark.parametrize("kind", [Noise, BatchedNoise])
def test_a_sample_that_always_crashes_is_named_through_wrappers(kind):
    dataset = Subset(ConcatDataset([Noise(10), kind(50, [17])]), range(59, 0, -1))
    dataset = dataset if kind is Noise else Subset(kind(50, [17]), range(49, 0, -1))
    seen = []
    with pytest.raises(
        WorkerCrashed, match=r"sample 32 \(noise/17.bin\) killed its worker 3 times with SIGSEGV"
    ) as caught:
        seen.extend(DataLoader(dataset, 4, num_workers=2))
    assert (caught.value.index, caught.value.signal, len(seen)) == (32, signal.SIGSEGV, 8)
    assert "in __getitem__\n    misbehave(self.how)" in caught.value.stack
    assert f"batchwell replay {caught.value.report}" in str(caught.value)


def test_sigkill_comes_with_memory_facts():
    with pytest.raises(WorkerCrashed, match=r"SIGKILL. Its last memory size was [\d,]+ MiB; .*OOM kill"):
        list(DataLoader(Noise(8, [3], "kill"), num_workers=1, retries=0))


@pytest.mark.parametrize(
    ("option", "place"),
    [("collate_fn", r"in collate_fn \(samples 0, 1\)"), ("worker_init_fn", "at start-up")],
)
def test_a_death_outside_samples_is_reported_as_that(option, place):
    with pytest.raises(WorkerCrashed, match=f"died 3 times {place} with exit code 3") as caught:
        list(DataLoader(range(8), 2, num_workers=1, on_error="skip", **{option: lambda _: misbehave("exit")}))
    assert caught.value.index is None


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_script_without_its_main_guard_is_told_the_line(tmp_path, method):
    code = f"""
        import batchwell
        loader = batchwell.DataLoader(range(4), num_workers=1, multiprocessing_context="{method}")
        for batch in loader: print(batch)
    """
    stderr = run_python(write_script(tmp_path, code), check=False).stderr
    assert (
        'line 4\n    for batch in loader: print(batch)\nPut that code under `if __name__ == "__main__":`'
        in stderr
    )
    assert stderr.count("Traceback") == 1 or method == "forkserver"  # the server may print its own


@pytest.mark.parametrize("how", ["sleep", "hold the GIL", "stop"])
def test_a_stuck_worker_is_replaced(tmp_path, how):
    loader = DataLoader(Noise(100, [57], how, tmp_path), num_workers=2, sample_timeout=0.5, **SEEDED)
    assert_same(list(loader), calm())
    assert loader.stats().restarts >= 1


@pytest.mark.parametrize("how", ["sleep", "hold the GIL"])
def test_a_sample_that_always_hangs_is_named_with_its_stack(how):
    with pytest.raises(WorkerHung, match=r"sample 5 \(noise/5.bin\) hung its worker 2 times") as caught:
        list(DataLoader(Noise(8, [5], how), 4, num_workers=1, sample_timeout=0.5, retries=1))
    assert caught.value.index == 5
    assert "misbehave(self.how)" in caught.value.stack


class Slow(Noise):
    def __getitem__(self, index):
        time.sleep(self.how)
        return index


def test_the_timeout_is_for_one_sample_and_not_for_the_batch_or_the_loop():
    loader = DataLoader(Slow(16, how=0.15), 8, num_workers=1, sample_timeout=1, prefetch_factor=1)
    for _ in loader:
        time.sleep(1.3)
    assert loader.stats().restarts == 0


def test_a_stall_is_logged_and_waited_out(monkeypatch, caplog):
    monkeypatch.setenv("BATCHWELL_STALL_SECONDS", "0.5")
    with caplog.at_level(logging.WARNING, "batchwell"):
        assert list(DataLoader(Slow(1, how=2), None, num_workers=1)) == [0]
    assert "on sample 0 (noise/0.bin)" in caplog.text
    assert "time.sleep(self.how)" in caplog.text


@pytest.mark.parametrize("bad", [[0], [13, 14], [38, 39]])
def test_a_resumable_iterable_goes_on_from_its_last_batch(tmp_path, bad):
    def run(dataset):
        return list(DataLoader(dataset, 3, num_workers=2, seed=1))

    assert_same(run(Counter(40, bad, tmp_path)), run(Counter(40)))


def test_an_iterable_that_always_dies_is_not_restarted_for_ever():
    with pytest.raises(WorkerCrashed, match="died 3 times"):
        list(DataLoader(Counter(40, [13]), 3, num_workers=2))


def test_a_warning_turned_into_an_error_loses_nothing(tmp_path):
    batches, seen = iter(DataLoader(Noise(40, [20], "kill", tmp_path), 4, num_workers=2)), []
    with warnings.catch_warnings():
        warnings.simplefilter("error", BatchwellWarning)
        with pytest.raises(BatchwellWarning):
            seen.extend(batches)
    assert indices_of([*seen, *batches]) == list(range(40))


@pytest.mark.filterwarnings("ignore::batchwell.BatchwellWarning")
def test_ctrl_c_while_a_worker_is_being_replaced_loses_nothing(monkeypatch):
    def interrupted(channel):
        if channel._unsent[0][1]:  # the request that carries the new worker's descriptors
            monkeypatch.undo()
            raise KeyboardInterrupt
        flush(channel)

    flush, loader = Channel.flush, DataLoader(range(40), 2, num_workers=1, prefetch_factor=2)
    batches = iter(loader)
    seen = [next(batches)]
    monkeypatch.setattr(Channel, "flush", interrupted)
    os.kill(*loader.stats().worker_memory, signal.SIGKILL)
    with pytest.raises(KeyboardInterrupt):
        seen.extend(batches)
    assert torch.cat([*seen, *batches]).tolist() == list(range(40))


def test_ctrl_c_during_a_fork_is_raised_afterwards():
    script = """
import os, signal, threading, time, batchwell

def interrupt():
    signal.pthread_kill(bystander.ident, signal.SIGINT)
    time.sleep(0.2)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
bystander = threading.Thread(target=time.sleep, args=(600,), daemon=True)
bystander.start()
trainer = os.getpid()
os.register_at_fork(after_in_parent=lambda: os.getpid() == trainer and interrupt())
try:
    list(batchwell.DataLoader(range(4), num_workers=1, multiprocessing_context="fork"))
except KeyboardInterrupt:
    print("raised")
"""
    assert run_python("-c", script).stdout == "raised\n"


def test_random_faults_change_nothing():
    assert "all as in a calm run" in run_python("-m", "benchmarks.chaos", "--faults=40", cwd=ROOT).stdout


def test_an_idle_death_between_epochs_is_free():
    with DataLoader(Noise(100), num_workers=2, persistent_workers=True, retries=0, **SEEDED) as loader:
        list(loader)
        pid = min(loader.stats().worker_memory)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
        loader.set_epoch(0)
        assert_same(list(loader), calm())
