"""Workers live as long as they should, and leave nothing behind."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from batchwell import DataLoader
from tests.support import (
    ORDINARY_PATH,
    Noise,
    assert_same,
    descendants,
    environment,
    is_running,
    slot_mappings,
    wait_until,
    write_script,
)

TRAINER = """
    import signal, sys, time, batchwell
    from tests.support import Noise

    if __name__ == "__main__":
        method, how = sys.argv[1:]
        told = []
        signal.signal(signal.SIGTERM, lambda *_: told.append(True))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dataset = Noise(10**6, [4] if how != "calm" else [], how)
        loader = batchwell.DataLoader(dataset, None, num_workers=2, multiprocessing_context=method)
        for step, _ in enumerate(loader):
            if step == 1:
                time.sleep(0.3)
                print(*loader.stats().worker_memory, flush=True)
            told += told[:1]
            if len(told) > 200:
                break
        print("restarts", loader.stats().restarts)
"""


@pytest.fixture
def start_trainer(tmp_path):
    started = []

    def start(*arguments, **variables):
        command = [sys.executable, write_script(tmp_path, TRAINER), *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        trainer = subprocess.Popen(command, env=environment(**variables), start_new_session=True, **pipes)
        started.append(trainer)
        assert len(trainer.stdout.readline().split()) == 2, trainer.stderr.read()
        return trainer, [child.pid for child in psutil.Process(trainer.pid).children(recursive=True)]

    yield start
    for trainer in started:
        trainer.kill()
        trainer.communicate()


@pytest.mark.parametrize(
    ("method", "how", "no_memfd"),
    [
        ("fork", "hold the GIL", 0),
        ("fork", "stop", 1),
        ("spawn", "hold the GIL", 0),
        ("forkserver", "sleep", 0),
    ],
)
def test_workers_die_with_a_killed_trainer(start_trainer, method, how, no_memfd):
    trainer, children = start_trainer(method, how, BATCHWELL_NO_MEMFD=no_memfd)
    assert not any("/dev/shm" in Path(f"/proc/{pid}/maps").read_text() for pid in (trainer.pid, *children))
    trainer.kill()
    wait_until(lambda: not any(map(is_running, children)), seconds=10)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_outlive_a_sigterm_to_the_whole_job(start_trainer, method):
    trainer, children = start_trainer(method, "calm", PYTHONPATH=ORDINARY_PATH)
    os.killpg(trainer.pid, signal.SIGTERM)
    assert trainer.communicate(timeout=60)[0] == "restarts 0\n"
    wait_until(lambda: not any(map(is_running, children)))


@pytest.mark.parametrize("no_memfd", [0, 1])
def test_ctrl_c_prints_one_traceback(start_trainer, no_memfd):
    trainer, children = start_trainer("fork", "calm", BATCHWELL_NO_MEMFD=no_memfd, PYTHONPATH=ORDINARY_PATH)
    os.killpg(trainer.pid, signal.SIGINT)
    stderr = trainer.communicate(timeout=60)[1]
    assert (stderr.count("Traceback"), stderr.splitlines()[-1]) == (1, "KeyboardInterrupt")
    assert not any(map(is_running, children))


def holdings():
    return descendants(), psutil.Process().num_fds(), slot_mappings(), threading.active_count()


@pytest.mark.parametrize("no_memfd", "01")
def test_nothing_is_left_after_break_or_an_exception(monkeypatch, no_memfd):
    monkeypatch.setenv("BATCHWELL_NO_MEMFD", no_memfd)
    list(DataLoader(range(2), num_workers=1))
    gc.collect()
    before = holdings()
    gc.disable()
    try:
        for _ in DataLoader(Noise(100), num_workers=2):
            break
        assert holdings() == before
        with pytest.raises(ValueError, match="bad sample") as kept:
            list(DataLoader(Noise(100, [9], "raise"), num_workers=2))
        assert holdings() == before, kept
        loader = DataLoader(Noise(100), 4, True, num_workers=2, persistent_workers=True, seed=1)
        next(iter(loader))
        del loader
        assert holdings() == before
    finally:
        gc.enable()


@pytest.mark.parametrize(("persistent", "epochs"), [(True, 1000), (False, 40)])
def test_many_epochs_leak_nothing(persistent, epochs):
    def run(count):
        with DataLoader([torch.ones(20_000)] * 3, num_workers=2, persistent_workers=persistent) as loader:
            for epoch in range(count):
                assert len(list(zip(range(2 + epoch % 3), loader, strict=False))) >= 2
                assert slot_mappings() < start + 30
        gc.collect()
        return holdings()

    start = slot_mappings()
    assert run(3) == run(epochs)


def test_loaders_work_from_several_threads_that_come_and_go():
    options = {"batch_size": 4, "shuffle": True, "num_workers": 2}
    with ThreadPoolExecutor(3) as threads:
        iterators = list(
            threads.map(lambda seed: iter(DataLoader(Noise(200), seed=seed, **options)), range(3))
        )
    time.sleep(0.2)  # the threads that started the workers are gone
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(list, iterators))
    assert_same(results, [list(DataLoader(Noise(200), 4, True, seed=seed)) for seed in range(3)])


def test_a_notebook_kernel_can_spawn_with_its_own_classes_and_be_interrupted(tmp_path):
    manager = pytest.importorskip("jupyter_client.manager")
    kernel = manager.KernelManager(transport="ipc", ip=str(Path(tmp_path, "kernel")))
    kernel.start_kernel(env=environment())
    client = kernel.client()
    client.start_channels()

    def cell(code):
        reply = client.execute_interactive(code, timeout=120, output_hook=lambda message: None)["content"]
        return reply.get("ename"), reply.get("evalue")

    try:
        client.wait_for_ready(60)
        define = """
import multiprocessing, time, batchwell
multiprocessing.set_start_method("fork")
class Squares:
    def __len__(self): return 6
    def __getitem__(self, index): return time.sleep(self.delay) or index * index
squares = Squares(); squares.delay = 0.5
loader = batchwell.DataLoader(squares, None, num_workers=2, persistent_workers=True)
"""
        assert cell(define) == (None, None)
        threading.Timer(1, kernel.interrupt_kernel).start()
        assert cell("while True: list(loader)")[0] == "KeyboardInterrupt"
        time.sleep(0.5)  # a kernel drops the requests that arrive right after an error
        assert cell("assert list(loader)[5] == 25 and loader.stats().restarts == 0") == (None, None)
        spawned = "batchwell.DataLoader(squares, None, num_workers=1, multiprocessing_context='spawn')"
        assert cell(f"squares.delay = 0; assert list({spawned})[5] == 25") == (None, None)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
