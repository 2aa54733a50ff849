"""`python -m benchmarks.loader_costs`: what the loader itself costs as work grows."""

import compileall
import contextlib
import itertools
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import psutil
import torch

from benchmarks.harness import in_fresh_process
from benchmarks.workloads import own_dataset


def loader_class(name):
    import batchwell

    return batchwell.DataLoader if name == "batchwell" else torch.utils.data.DataLoader


def descriptors(tensors, kept):
    dataset = [[torch.ones(20_000 if n == 0 else 9) for n in range(tensors)]] * kept
    batches, most = [], 0
    for batch in loader_class("batchwell")(dataset, None, num_workers=2):
        batches.append(batch)
        most = max(most, psutil.Process().num_fds())
    return most


def first_batch(name, row, batch_size):
    dataset, make = getattr(own_dataset, row)(None), loader_class(name)
    start = time.perf_counter()
    batches = iter(make(dataset, batch_size, True, num_workers=2))
    next(batches)
    return time.perf_counter() - start


def recovery():
    """From the kill to the first batch that the new worker makes."""
    warnings.simplefilter("ignore")
    loader = loader_class("batchwell")(own_dataset.tiny(None), 256, num_workers=2)
    batches = iter(loader)
    list(itertools.islice(batches, 20))
    pid = min(loader.stats().worker_memory)
    start = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    list(itertools.islice(batches, 8))
    assert loader.stats().restarts == 1
    return time.perf_counter() - start


def workers_outlive_trainer():
    receiver, sender = multiprocessing.Pipe(False)

    def train():
        batches = iter(
            loader_class("batchwell")(range(99), num_workers=2, worker_init_fn=lambda _: time.sleep(99))
        )
        time.sleep(0.5)
        sender.send(None)
        next(batches)

    trainer = multiprocessing.Process(target=train)
    trainer.start()
    receiver.recv()
    family = psutil.Process(trainer.pid).children(recursive=True)
    start = time.perf_counter()
    trainer.kill()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.001)
    return time.perf_counter() - start


def seeded_start(resume):
    make = loader_class("batchwell")
    start = time.perf_counter()
    loader = make(range(10**10), 256, True, seed=0, shard=(7, 4096))
    if resume:
        loader.load_state_dict(loader.state_dict() | {"done": [[0, 9 * 10**9]], "step": 8583})
    next(iter(loader))
    return time.perf_counter() - start


class Lengths:
    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return len(self.names[index])


def worker_growth(shared):
    """Bytes of its own that a worker gains over an epoch of 2 million strings."""
    import batchwell

    names = (f"train/class{n % 1000:04d}/image{n:09d}.jpg" for n in range(2_000_000))
    dataset = Lengths(batchwell.SharedList(names) if shared else list(names))
    loader = batchwell.DataLoader(dataset, 1000, True, num_workers=2, persistent_workers=True, seed=0)
    batches = iter(loader)
    next(batches), next(batches)
    pid = min(loader.stats().worker_memory)

    def private():
        maps = psutil.Process(pid).memory_maps()
        return sum(each.private_dirty for each in maps if "memfd" not in each.path)

    before = private()
    sum(1 for _ in batches)
    return private() - before


def peak_shared_memory(loaders, batch_bytes, max_memory):
    def in_use():
        return int(Path("/proc/meminfo").read_text().split("Shmem:")[1].split()[0]) << 10

    def watch():
        while not over.wait(0.01):
            peaks.append(in_use())

    dataset = [torch.ones(batch_bytes // 8, dtype=torch.uint8)] * 80
    over, peaks, before = threading.Event(), [], in_use()
    threading.Thread(target=watch).start()
    make = loader_class("batchwell")
    iterators = [
        iter(make(dataset, 8, num_workers=2, prefetch_factor=4, max_memory=max_memory))
        for _ in range(loaders)
    ]
    for batches in iterators * 8:
        next(batches)
        time.sleep(0.5 / loaders)  # a slow trainer, so that prefetching fills up
    over.set()
    return max(peaks) - before


def import_seconds():
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)  # as installing a wheel does
    code = "import torch, time; t = time.perf_counter(); import batchwell; print(time.perf_counter() - t)"
    return float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)


def median(function, *arguments):
    return statistics.median(in_fresh_process(function, *arguments) for _ in range(5))


def main():
    counts = [in_fresh_process(descriptors, *shape) for shape in ((1, 10), (2000, 10), (1, 2000))]
    print(f"descriptors with 1 tensor, with 2,000 tensors, with 2,000 kept batches: {counts}")
    for row, batch_size in (("tiny", 256), ("big", 64)):
        pairs = [
            [in_fresh_process(first_batch, name, row, batch_size) for name in ("batchwell", "torch")]
            for _ in range(7)
        ]
        ours, theirs = (statistics.median(side) * 1000 for side in zip(*pairs, strict=True))
        ratio = statistics.median(one / other for one, other in pairs)
        print(f"first batch, {row}: {ours:.0f} ms, torch {theirs:.0f} ms: {ratio:.2f}x (target 1.5x)")
    print(f"killed worker to moving stream: {median(recovery) * 1000:.0f} ms (target 250)")
    print(f"killed trainer to no workers: {median(workers_outlive_trainer) * 1000:.0f} ms (target 1,000)")
    start, resume = (median(seeded_start, each) * 1000 for each in (False, True))
    print(f"10 billion samples: start {start:.1f} ms, resume {resume:.1f} ms (target 50)")
    seconds = statistics.median(import_seconds() for _ in range(3))
    print(f"import after torch: {seconds * 1000:.0f} ms (target 50)")
    shared, plain = (in_fresh_process(worker_growth, each) / 2**20 for each in (True, False))
    print(f"worker growth over 2 million strings: SharedList {shared:.1f} MiB, list {plain:.1f} MiB")
    for loaders, size, limit in ((1, 800_000_000, 1_700_000_000), (9, 40_000_000, 100_000_000)):
        peak = in_fresh_process(peak_shared_memory, loaders, size, limit)
        print(
            f"{loaders} loaders, batches of {size / 1e6:.0f} MB, "
            f"max_memory {limit / 1e6:.0f} MB each: peak {peak / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    main()
