"""`python -m benchmarks.shard_costs [CASE ...]`: indexing time and a worker's memory, at ten times the data.

Times are CPU seconds of all processes but the server's, each the least of a few tries with an empty cache.
"""

import contextlib
import os
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import batchwell
from benchmarks.harness import in_fresh_process
from testdata.hdf5 import write as write_hdf5
from testdata.images import encoded, photo
from testdata.servers import FileServer
from testdata.shards import labelled_members, write_parquet, write_tar

SAMPLES_IN_FILE, ROWS_IN_GROUP = 1000, 10
TRIES = 3
BATCH_SIZE, BATCHES, REMOTE_BATCHES = 64, 100, 20
FIELDS = ["jpg", "cls"]

# Each of these writes so many files, row groups or objects. `place` is the folder's path, or its URL.
# It gives the source's class and its arguments.


def shards(folder, place, count, samples=SAMPLES_IN_FILE):
    members = labelled_members([bytes(2000)] * samples, range(samples))
    return batchwell.tar.Samples, _linked(write_tar(folder / "0.tar", members), place, count), FIELDS


def small_shards(folder, place, count):
    return shards(folder, place, count, SAMPLES_IN_FILE // 10)


def parquet_files(folder, place, count, rows=SAMPLES_IN_FILE):
    path = write_parquet(folder / "0.parquet", {"jpg": [b"x"] * rows, "cls": range(rows)}, ROWS_IN_GROUP)
    return batchwell.parquet.Rows, _linked(path, place, count), FIELDS


def row_groups(folder, place, count):
    return parquet_files(folder, place, 1, count * ROWS_IN_GROUP)


def npy_files(folder, place, count):
    np.save(folder / "0.npy", np.zeros((SAMPLES_IN_FILE, 64), np.float32))
    return batchwell.arrays.Rows, _linked(folder / "0.npy", place, count)


def token_files(folder, place, count):
    np.zeros(SAMPLES_IN_FILE * 128, np.uint16).tofile(folder / "0.bin")
    return batchwell.arrays.Tokens, _linked(folder / "0.bin", place, count), 128, "uint16"


def time_windows(folder, place, count):
    steps = np.zeros((SAMPLES_IN_FILE, 8, 8), np.float32)
    path = write_hdf5(folder / "0.h5", {"t2m": steps}, chunks=(10, 8, 8), compression="gzip")
    return partial(batchwell.hdf5.Rows, window=4), _linked(path, place, count), "t2m"


def pictures(folder, place, count):
    """Queries make one file many objects."""
    (folder / "0.jpg").write_bytes(encoded(photo()[:16, :16]))
    (folder / "list.txt").write_text("".join(f"{place}/0.jpg?{number}\t1\n" for number in range(count)))
    return batchwell.images.List, f"{place}/list.txt"


class Case(NamedTuple):
    write: Callable
    usual_count: int
    is_remote: bool = False


CASES = {
    "shards": Case(shards, 10),
    "parquet-files": Case(parquet_files, 10),
    "row-groups": Case(row_groups, 1000),
    "npy-files": Case(npy_files, 100),
    "token-files": Case(token_files, 100),
    "time-windows": Case(time_windows, 20),
    "shard-urls": Case(small_shards, 16, is_remote=True),  # so that both counts use all indexing threads
    "parquet-urls": Case(parquet_files, 10, is_remote=True),
    "npy-urls": Case(npy_files, 30, is_remote=True),
    "picture-urls": Case(pictures, 10_000, is_remote=True),
}


class Costs(NamedTuple):
    samples: int
    first: float
    """Seconds to open it with an empty cache."""
    again: float
    memory: float
    """A worker's own MiB after shuffled batches."""


def costs(folder, batches, source, *arguments):
    os.environ["NO_PROXY"] = "127.0.0.1"
    firsts, agains = [], []
    for number in range(TRIES):  # the first one also pays for imports, and for starting the courier
        os.environ["BATCHWELL_CACHE"] = str(folder / f"cache-{number}")
        for seconds in (firsts, agains):
            start = _cpu_seconds()
            dataset = source(*arguments)
            seconds.append(_cpu_seconds() - start)
    loader = batchwell.DataLoader(dataset, BATCH_SIZE, shuffle=True, seed=0, num_workers=1)
    stream = iter(loader)
    for _ in range(batches):
        next(stream)
    return Costs(len(dataset), min(firsts), min(agains), _workers_memory())


def measure(case, count):
    with tempfile.TemporaryDirectory() as name, contextlib.closing(FileServer(name)) as server:
        source = case.write(Path(name), server.url if case.is_remote else name, count)
        return in_fresh_process(costs, Path(name), REMOTE_BATCHES if case.is_remote else BATCHES, *source)


def tarfile_seconds():
    with tempfile.TemporaryDirectory() as name:
        shards(Path(name), name, 1)
        start = time.process_time()
        with tarfile.open(Path(name, "0.tar")) as archive:
            archive.getmembers()
        return time.process_time() - start


def _linked(path, place, count):
    """The names of so many links to the file."""
    for number in range(1, count):
        os.link(path, path.with_stem(str(number)))
    os.utime(path, (0, 0))
    return [f"{place}/{number}{path.suffix}" for number in range(count)]


def _workers_memory():
    """Not the shared cache, whose pages would count as the worker's own while no other process uses them."""
    me = psutil.Process()
    forks = [each for each in me.children(recursive=True) if each.cmdline() == me.cmdline()]  # no courier
    worker = max(forks, key=lambda each: each.cpu_times().user)  # not the template that it was forked from
    private = [each for each in worker.memory_maps(grouped=False) if each.perms.endswith("p")]
    return sum(each.private_dirty for each in private) / 2**20


def _cpu_seconds():
    """Of this process and its courier."""
    return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children())


def main():
    for name in sys.argv[1:] or CASES:
        count = CASES[name].usual_count
        usual, large = measure(CASES[name], count), measure(CASES[name], 10 * count)
        print(
            f"{name}, {count:,} and {10 * count:,} ({large.samples:,} samples): "
            f"indexed in {usual.first:.3f} and {large.first:.3f} s ({large.first / usual.first:.1f}x), "
            f"opened again in {usual.again:.3f} and {large.again:.3f} s; "
            f"{usual.memory:.0f} and {large.memory:.0f} MiB in a worker",
            flush=True,
        )
        if name == "shards":
            print(f"  tarfile would take {10 * count * tarfile_seconds():.1f} s")


if __name__ == "__main__":
    main()
