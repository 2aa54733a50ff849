"""`python -m benchmarks.hdf5_costs [PART ...]`: cold starts, memory and growth of the HDF5 sources."""

import argparse
import itertools
import os
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil

from batchwell.storage.cache_folder import cache_folder
from benchmarks.__main__ import prepared_folder
from benchmarks.harness import all_workloads, in_fresh_process
from benchmarks.peers import batchwell_loader, torch_loader
from benchmarks.workloads import events, hdf5

ROUNDS = 3
SOURCES = {
    "rows-plain": hdf5.rows,
    "rows-gzip": hdf5.rows,
    "rows-auto": hdf5.rows,
    "keyed": hdf5.keyed,
    "events": events.windows,
}


def main(argv=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    names = parser.parse_args(argv).parts or PARTS
    if reason := hdf5.without_photos():
        print(f"HDF5 costs: skipped, {reason}")
        return
    for name in names:
        print(f"{name}: {PARTS[name].__doc__}", flush=True)
        PARTS[name]()


def first_epoch():
    """rows-auto from an empty chunk cache, against one whole-array read by h5py (target: within 1.5x)"""
    folder = folder_of("rows-auto")
    ours, theirs = medians((_first_epoch, folder), (_whole_array, folder))
    print(f"  first epoch {ours:.2f} s, h5py's read {theirs:.2f} s: {ours / theirs:.2f}x")


def small_cache():
    """rows-auto with a cache of a quarter of its size"""
    folder = folder_of("rows-auto")
    ours, theirs = medians(
        (_rate, "rows-auto", folder, True, 1.5, 4), (_rate, "rows-auto", folder, False, 1.5)
    )
    print(f"  {ours:,.0f} samples/s, torch {theirs:,.0f}: {ours / theirs:.1f}x")


def cold_disk():
    """the first batches with the file dropped from the page cache"""
    for row in ("rows-plain", "rows-gzip"):
        folder = folder_of(row)
        ours, one_by_one, theirs = medians(
            *[(_cold_rate, row, folder, how) for how in ("together", "singly", "torch")]
        )
        print(f"  {row}: {ours:,.0f} samples/s; read one by one {one_by_one:,.0f}; torch {theirs:,.0f}")


def memory():
    """a worker's private memory after a fifth of an epoch and at its end (target: flat)"""
    cases = [(row, SOURCES[row], folder_of(row), all_workloads()[row].batch_size) for row in SOURCES]
    cases += [
        ("100,000 keys", _open_keys, _made("keys", 100_000), 64),
        ("2,000 files", _open_files, _made("files", 2000), 64),
    ]
    for name, *case in cases:
        early, late = in_fresh_process(_worker_memory, *case)
        print(f"  {name}: {early / 2**20:.1f} MiB, then {late / 2**20:.1f} MiB", flush=True)


def growth():
    """ten times the rows, keys or files (target: at most 12x the indexing time, the same rate)"""
    for kind, count, opener in [
        ("rows", 20_000, _open_files),
        ("keys", 10_000, _open_keys),
        ("files", 200, _open_files),
    ]:
        calls = [(_index_and_read, opener, _made(kind, size)) for size in (count, 10 * count)]
        small, large = medians(*calls, rounds=5)
        print(
            f"  {count:,} to {10 * count:,} {kind}: indexing {small[0]:.2f} to {large[0]:.2f} s "
            f"({large[0] / small[0]:.1f}x), from the saved index {large[1]:.2f} s; "
            f"{small[2]:,.0f} to {large[2]:,.0f} samples/s ({large[2] / small[2]:.2f}x)",
            flush=True,
        )


def concat():
    """a ConcatDataset with one Rows for each file, against one Rows of all (target: about as fast)"""
    for kind, count in [("halves", 40_000), ("files", 200)]:
        folder = _made(kind, count)
        joined, whole = medians(
            (_wrapped_rate, _open_each_file, folder), (_wrapped_rate, _open_files, folder)
        )
        parts = len(list(folder.glob("*.h5")))
        print(f"  {parts} parts: {joined:,.0f} samples/s, one Rows {whole:,.0f}: {joined / whole:.2f}x")


PARTS = {
    "first-epoch": first_epoch,
    "small-cache": small_cache,
    "cold-disk": cold_disk,
    "memory": memory,
    "growth": growth,
    "concat": concat,
}


def folder_of(row):
    return prepared_folder(all_workloads()[row])


def medians(*calls, rounds=ROUNDS):
    return np.median([[in_fresh_process(*call) for call in calls] for _ in range(rounds)], axis=0)


def _first_epoch(folder):
    import batchwell.hdf5  # noqa: F401  (imports are not timed, on either side)

    start = time.perf_counter()
    for _ in batchwell_loader(hdf5.rows(folder), 16, True, 2, seed=0):
        pass
    return time.perf_counter() - start


def _whole_array(folder):
    import h5py

    start = time.perf_counter()
    h5py.File(folder / "data.h5")["data"][...]
    return time.perf_counter() - start


def _loader(row, folder, is_ours):
    batch_size = all_workloads()[row].batch_size
    if is_ours:
        return batchwell_loader(hdf5.rows(folder), batch_size, True, 2, seed=0)
    return torch_loader(hdf5.H5pyRows(folder), batch_size, True, 2)


def _rate(row, folder, is_ours, seconds, times_the_cache=None):
    if times_the_cache:
        import batchwell.hdf5

        batchwell.hdf5.set_cache_size(hdf5.PATCHES * 3 * 64 * 64 // times_the_cache)
        warnings.simplefilter("ignore", batchwell.BatchwellWarning)
    return _samples_per_second(_loader(row, folder, is_ours), seconds)


def _samples_per_second(loader, seconds):
    stream = itertools.chain.from_iterable(itertools.repeat(loader))
    next(stream), next(stream)  # one from each worker
    start = time.perf_counter()
    for batches, _ in enumerate(stream, 1):
        if (elapsed := time.perf_counter() - start) >= seconds and batches % 2 == 0:
            return batches * loader.batch_size / elapsed
    raise AssertionError("the stream is endless")


def _cold_rate(row, folder, how):
    loader = _loader(row, folder, how != "torch")
    with open(folder / "data.h5", "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if how == "singly":
        del os.posix_fadvise  # as on a system without it
    start = time.perf_counter()
    samples = sum(len(labels) for _, labels in itertools.islice(loader, 2048 // loader.batch_size))
    return samples / (time.perf_counter() - start)


def _worker_memory(opener, folder, batch_size):
    """Anonymous memory that is the worker's alone. File pages and shared memory are the machine's."""

    def private():
        sizes = []
        for child in psutil.Process().children(recursive=True):
            regions = [region for region in child.memory_maps() if not region.path.startswith("/")]
            sizes.append(sum(region.private_dirty for region in regions))
        return max(sizes)

    loader = batchwell_loader(opener(folder), batch_size, True, 2, seed=0)
    return [private() for step, _ in enumerate(loader, 1) if step in (len(loader) // 5, len(loader))]


def _index_and_read(opener, folder):
    import batchwell.hdf5  # noqa: F401

    with tempfile.TemporaryDirectory() as os.environ["BATCHWELL_CACHE"]:
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            source = opener(folder)
            seconds.append(time.perf_counter() - start)
    loader = batchwell_loader(source, 64, True, 2, seed=0)
    _samples_per_second(loader, 0.5)
    return *seconds, _samples_per_second(loader, 1.5)


def _open_files(folder):
    import batchwell.hdf5

    return batchwell.hdf5.Rows(folder / "*.h5", "data")


def _open_each_file(folder):
    from torch.utils.data import ConcatDataset

    import batchwell.hdf5

    return ConcatDataset([batchwell.hdf5.Rows(path, "data") for path in sorted(folder.glob("*.h5"))])


def _wrapped_rate(opener, folder):
    return _samples_per_second(batchwell_loader(opener(folder), 100, True, 0, seed=0), 1.0)


def _open_keys(folder):
    import batchwell.hdf5

    return batchwell.hdf5.Keyed(folder / "0.h5")


def _made(kind, count):
    """Vectors of 128 floats: a gzip chunk or a dataset for each, in two files, or 100 to a file."""
    from testdata.hdf5 import numbers, write

    folder = Path(cache_folder("benchmarks"), f"{count}-{kind}")
    if not (folder / ".complete").exists():
        folder.mkdir(exist_ok=True)
        if kind == "rows":
            write(folder / "0.h5", {"data": numbers((count, 128))}, chunks=(1, 128), compression="gzip")
        elif kind == "halves":
            for number in range(2):
                write(folder / f"{number}.h5", {"data": numbers((count // 2, 128), seed=number)})
        elif kind == "keys":
            write(
                folder / "0.h5", {f"key{number:07}": row for number, row in enumerate(numbers((count, 128)))}
            )
        for number in range(count if kind == "files" else 0):
            write(folder / f"{number}.h5", {"data": np.full((100, 128), number, np.float32)})
        (folder / ".complete").touch()
    return folder


if __name__ == "__main__":
    main(None)
