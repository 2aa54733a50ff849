"""`make chaos`: kill and stop workers at random moments, and compare the stream with a calm run's."""

import argparse
import contextlib
import itertools
import os
import random
import signal
import tempfile
import threading
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import h5py
import lmdb
import numpy as np
import psutil
import torch
from PIL import Image

import batchwell
from batchwell import augment
from benchmarks.workload import leaves


@dataclass
class Outcome:
    faults: int = 0
    restarts: int = 0
    batches: int = 0


class Drawn(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.rand(20_000), np.random.rand(3), random.random(), batchwell.rng().random()


def sources(folder):
    """Makers of datasets. The HDF5 chunks span many rows, so the workers fill the shared cache."""
    values = np.random.default_rng(0).integers(0, 40, (400, 3, 48, 48), np.uint8)
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(50, 1, 16, 16), compression="gzip", shuffle=True)
        for index, row in enumerate(values[:100]):
            file.create_dataset(f"keyed/{index}", data=row, compression="gzip")
    with lmdb.open(str(folder / "db"), 1 << 26) as database, database.begin(write=True) as transaction:
        for index, row in enumerate(values[:200]):
            path = folder / "images" / str(index % 3) / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(row.transpose(1, 2, 0) * 6).save(path)
            transaction.put(b"%08d" % index, path.read_bytes())
    steps = [augment.RandomResizedCrop(32), augment.RandAugment(), augment.Normalize([0.5] * 3, [0.2] * 3)]
    copies = itertools.count()

    def uncached_rows():
        path = folder / f"rows{next(copies)}.h5"
        path.write_bytes((folder / "rows.h5").read_bytes())
        return batchwell.hdf5.Rows(path, "x")

    return [
        Drawn,
        uncached_rows,
        lambda: batchwell.hdf5.Keyed(folder / "rows.h5", "keyed"),
        lambda: batchwell.images.Folder(folder / "images", transform=augment.Compose(steps)),
        lambda: batchwell.lmdb.Records(folder / "db", transform=augment.Compose(steps)),
    ]


@contextlib.contextmanager
def hazard(loader, choices, outcome):
    """Until the block ends, a thread kills or stops the loader's workers, at times two at once."""
    over = threading.Event()

    def strike():
        while not over.wait(choices.expovariate(1 / 0.06)):
            pids = list(loader.stats().worker_memory)
            for pid in choices.sample(pids, min(len(pids), choices.choice([1, 1, 1, 2]))):
                number = choices.choices([signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP], [6, 3, 1])[0]
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker = psutil.Process(pid)
                    is_ours = os.getpid() in [parent.pid for parent in worker.parents()]
                    if is_ours and worker.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED):
                        worker.send_signal(number)
                        outcome.faults += 1

    thread = threading.Thread(target=strike)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def run_chaos(folder, faults, choices, seconds=0):
    outcome, deadline = Outcome(), time.monotonic() + seconds
    for number, make in enumerate(itertools.cycle(sources(folder))):
        if outcome.faults >= faults and time.monotonic() >= deadline:
            return outcome
        world_size = choices.choice([1, 2, 3])
        shard = (choices.randrange(world_size), world_size)
        options = {"batch_size": choices.choice([4, 8]), "shuffle": True, "seed": number, "shard": shard}
        patience = {"retries": 20, "sample_timeout": 0.5}
        rough = batchwell.DataLoader(make(), num_workers=2, persistent_workers=True, **patience, **options)
        seen, goal = [], outcome.faults + 8
        with warnings.catch_warnings(), rough:
            warnings.simplefilter("ignore", batchwell.BatchwellWarning)
            batches = itertools.chain.from_iterable(itertools.repeat(rough))
            with hazard(rough, random.Random(choices.random()), outcome):
                while outcome.faults < goal:
                    seen.append(fingerprint(next(batches)))
                    time.sleep(choices.choice([0, 0, 0.005]))  # so that some faults find a worker idle
            seen += map(fingerprint, itertools.islice(batches, 8))
        calm = itertools.chain.from_iterable(itertools.repeat(batchwell.DataLoader(make(), **options)))
        if seen != list(map(fingerprint, itertools.islice(calm, len(seen)))):
            raise AssertionError(f"round {number}: the stream of {type(rough.dataset).__name__} changed")
        outcome.restarts += rough.stats().restarts
        outcome.batches += len(seen)
    raise AssertionError("there are no sources")


def fingerprint(batch):
    return hash(tuple(array.tobytes() for array in leaves(batch)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="go on until this many")
    parser.add_argument("--seconds", type=float, default=0, help="and for at least this long")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        outcome = run_chaos(Path(folder), arguments.faults, random.Random(arguments.seed), arguments.seconds)
    print(
        f"{outcome.faults:,} faults, {outcome.restarts:,} restarts, "
        f"{outcome.batches:,} batches: all as in a calm run"
    )


if __name__ == "__main__":
    main()
