"""`python -m benchmarks.block_costs [reads] [scale]`: what `shuffle="blocks"` reads and costs."""

import itertools
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import psutil
from torch.utils.data import Dataset

import batchwell
from batchwell import hdf5
from benchmarks.harness import in_fresh_process

ROWS, ROW_SHAPE = 20_000, (3, 32, 32)
CHUNKS = {"125 rows in 12 chunks": (125, 1, 16, 16), "50 rows": (50, 3, 32, 32), "8 rows": (8, 3, 32, 32)}
BILLION = 10**9


def bytes_read_by_rank(path, window, rank, ranks, workers, threads):
    """What the kernel counts for the readers over one epoch, with a cache of one window."""
    hdf5.set_cache_size(window)
    loader = batchwell.DataLoader(
        hdf5.Rows(path, "data"),
        16,
        "blocks",
        shuffle_window=window,
        shard=(rank, ranks),
        num_workers=workers,
        threads=threads,
        persistent_workers=workers > 0,
    )
    before = psutil.Process().io_counters().read_chars
    for _ in loader:
        pass
    if workers:
        return sum(child.io_counters().read_chars for child in psutil.Process().children(recursive=True))
    return psutil.Process().io_counters().read_chars - before


def reads():
    """The data is twenty times the window and the cache."""
    values = np.random.default_rng(0).integers(0, 256, (ROWS, *ROW_SHAPE), np.uint8)
    window = values.nbytes // 20
    for name, chunks in CHUNKS.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "data.h5")
            with h5py.File(path, "w") as file:
                stored = file.create_dataset("data", data=values, chunks=chunks, compression="gzip")
                size = stored.id.get_storage_size()
            for ranks, workers, threads in [(1, 2, 1), (1, 2, 8), (4, 2, 1)]:
                each = [
                    in_fresh_process(bytes_read_by_rank, path, window, rank, ranks, workers, threads)
                    for rank in range(ranks)
                ]
                readers = f"{ranks} ranks of {workers} workers of {threads} threads"
                print(f"blocks of {name}, {readers}: {sum(each) / size:.3f} reads of each byte")


class Numbers(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index


def first_batch(ranks, state=None, skip=0):
    """Seconds from nothing to the first batch, and the loader's state after it and `skip` more samples."""
    start = time.perf_counter()
    loader = batchwell.DataLoader(Numbers(BILLION), 256, "blocks", shard=(0, ranks))
    if state:
        loader.load_state_dict(state)
    next(iter(loader))
    seconds, state = time.perf_counter() - start, loader.state_dict()
    state["done"][0][1] += skip
    return seconds, state


def scale():
    """A billion samples, in a million blocks."""
    first_batch(1)
    state = None
    for ranks in (4, 4, 3, 5):
        seconds, state = first_batch(ranks, state, skip=256 * ranks * 100_000)
        print(f"to the first batch on {ranks} ranks, from where the last line stopped: {seconds:.2f} s")
    tracemalloc.start()
    first_batch(5, state)
    print("memory for that resume, at its peak: {1:,} bytes".format(*tracemalloc.get_traced_memory()))
    tracemalloc.stop()
    for shuffle, batch_size in itertools.product(("blocks", True), (16, 256)):
        batches = batchwell.DataLoader(Numbers(BILLION), batch_size, shuffle, seed=0).sampler.batches()
        next(batches)
        start, steps = time.process_time(), 2_000_000 // batch_size
        for _ in itertools.islice(batches, steps):
            pass
        seconds = (time.process_time() - start) / steps
        print(f"shuffle={shuffle!r}, batch {batch_size}: {seconds * 1e6:.1f} µs a step")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("reads", "scale"):
        {"reads": reads, "scale": scale}[part]()
