"""`python -m benchmarks.shard_costs`: indexing time and workers' memory, at ten times the data."""

import os
import tarfile
import tempfile
import time
from pathlib import Path

import psutil

import batchwell
from benchmarks.harness import in_fresh_process
from testdata.shards import labelled_members, write_parquet, write_tar

SAMPLES_IN_SHARD, ROWS_IN_GROUP = 1000, 10


def shards(folder, count):
    members = labelled_members([bytes(2000)] * SAMPLES_IN_SHARD, range(SAMPLES_IN_SHARD))
    return _linked(write_tar(folder / "0.tar", members), count)


def parquet_files(folder, count, groups=100):
    columns = {"jpg": [b"x"] * (groups * ROWS_IN_GROUP), "cls": range(groups * ROWS_IN_GROUP)}
    return _linked(write_parquet(folder / "0.parquet", columns, ROWS_IN_GROUP), count)


def row_groups(folder, count):
    return parquet_files(folder, 1, 100 * count)


def _linked(path, count):
    os.utime(path, (0, 0))
    for number in range(1, count):
        os.link(path, path.with_stem(str(number)))
    return str(path.with_stem("*"))


def costs(pattern):
    """Seconds to open it once and again, and a worker's own MiB after 6,400 shuffled samples."""
    source = batchwell.tar.Samples if pattern.endswith(".tar") else batchwell.parquet.Rows
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        dataset = source(pattern, ["jpg", "cls"])
        seconds.append(time.perf_counter() - start)
    batches = iter(batchwell.DataLoader(dataset, 64, shuffle=True, seed=0, num_workers=1))
    for _ in range(100):
        next(batches)
    worker = max(psutil.Process().children(recursive=True), key=lambda each: each.cpu_times().user)
    return len(dataset), *seconds, worker.memory_full_info().uss / 2**20


def tarfile_seconds(pattern):
    start = time.perf_counter()
    with tarfile.open(pattern.replace("*", "0")) as archive:
        archive.getmembers()
    return time.perf_counter() - start


def main():
    for write in (shards, parquet_files, row_groups):
        for count in (10, 100):
            with tempfile.TemporaryDirectory() as folder:
                pattern = write(Path(folder), count)
                samples, first, again, memory = in_fresh_process(costs, pattern)
                print(
                    f"{write.__name__}, {samples:,} samples: indexed in {first:.3f} s, opened again in "
                    f"{again:.3f} s; {memory:.0f} MiB in a worker"
                )
                if write is shards:
                    print(f"  tarfile would take {count * tarfile_seconds(pattern):.1f} s")


if __name__ == "__main__":
    main()
