"""`python -m benchmarks.waiting [PART ...]`: samples that wait, and the trainer's cost with many workers."""

import itertools
import multiprocessing
import os
import pickle
import statistics
import sys
import time
import warnings

import numpy as np
import torch

from batchwell.transport.pickles import dump_batch
from benchmarks.harness import in_fresh_process
from benchmarks.loader_costs import loader_class
from benchmarks.workloads import own_dataset

ROUNDS = 3


class Sleeping:
    """Each sample sleeps for its entry of `seconds`."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return len(self.seconds)

    def __getitem__(self, index):
        time.sleep(self.seconds[index])
        return index


def share_of_ideal(name, seconds, batch_size, workers, at_once, options):
    """The rate of a whole epoch, from `iter()` on running workers, over that with no thread ever idle."""
    warnings.simplefilter("ignore")  # torch's, about more workers than cores
    loader = loader_class(name)(
        Sleeping(seconds), batch_size, num_workers=workers, persistent_workers=True, **options
    )
    list(itertools.islice(loader, workers))
    time.sleep(1.2)  # for torch's workers to finish what they were given
    start = time.perf_counter()
    indices = torch.cat(list(loader))
    elapsed = time.perf_counter() - start
    assert indices.tolist() == list(range(len(seconds)))
    return sum(seconds) / at_once / elapsed


def stragglers():
    for name in ("batchwell", "torch"):
        shares = []
        for seed in range(ROUNDS):
            seconds = np.where(np.random.default_rng(seed).random(12_800) < 0.01, 0.5, 0.005).tolist()
            shares.append(in_fresh_process(share_of_ideal, name, seconds, 8, 16, 16, {}))
        print(f"stragglers, {name}: {spread(shares, '.0%')} of the ideal (target 75%)")


def threads():
    arguments = ("batchwell", [0.03] * 6400, 64, 2, 64, {"threads": 32})
    shares = [in_fresh_process(share_of_ideal, *arguments) for _ in range(ROUNDS)]
    print(f"threads: {spread(shares, '.0%')} of 2,133 samples a second (target 80%)")


def waits_in_a_loop(prefetch_epochs):
    """The median wait for the first batch of a later epoch, `iter()` included, and that for any other."""
    options = {"seed": 0, "persistent_workers": True, "prefetch_epochs": prefetch_epochs}
    loader = loader_class("batchwell")(Sleeping([0.005] * 96), 8, True, num_workers=2, **options)
    firsts, others = [], []
    for _ in range(8):
        start = time.perf_counter()
        for step, _ in enumerate(loader):
            (others if step else firsts).append(time.perf_counter() - start)
            time.sleep(0.03)
            start = time.perf_counter()
    return statistics.median(firsts[1:]), statistics.median(others)


def epoch_gap():
    for prefetch_epochs in (True, False):
        first, other = in_fresh_process(waits_in_a_loop, prefetch_epochs)
        print(f"{prefetch_epochs=}: first batch {first * 1000:.2f} ms, any other {other * 1000:.2f} ms")


class Replayed:
    """Sleeps, and gives the same finished batch again, so that many workers need no cores."""

    def __init__(self, length, batch, seconds):
        self.length, self.batch, self.seconds = length, batch, seconds

    def __len__(self):
        return self.length

    def __getitems__(self, indices):
        time.sleep(self.seconds)
        return self.batch


# By row: the dataset, the batch size, the collation, seconds between two batches, and the target in ms.
TRAINER_ROWS = {
    "tiny": (own_dataset.tiny, 256, torch.utils.data.default_collate, 0.0005, 0.06),
    "many": (own_dataset.many, 4, own_dataset.as_list, 0.0015, 0.3),
    "big": (own_dataset.big, 64, torch.utils.data.default_collate, 0.01, 0.1),
}


def trainer_seconds(row, sleeping_workers):
    """Of CPU for each batch: with the row's own two workers, or with so many that sleep."""
    warnings.simplefilter("ignore")
    make_dataset, batch_size, collate, pace, _ = TRAINER_ROWS[row]
    dataset = make_dataset(None)
    if sleeping_workers:
        batch = collate([dataset[index] for index in range(batch_size)])
        dataset, collate = Replayed(len(dataset) * 10, batch, pace * sleeping_workers), own_dataset.as_list
    options = {"num_workers": sleeping_workers or 2, "collate_fn": collate, "persistent_workers": True}
    loader = loader_class("batchwell")(dataset, batch_size, True, seed=0, **options)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def count_for(seconds):
        deadline = time.perf_counter() + seconds
        return 1 + sum(1 for _ in itertools.takewhile(lambda _: time.perf_counter() < deadline, batches))

    next(batches)
    count_for(2)  # until the workers have all their slots
    start = time.process_time()
    count = count_for(2)
    return (time.process_time() - start) / count


def bare_seconds(row):
    """The floor of `trainer_seconds`: draw indices, send them, wait for a byte, and make the tensor objects.

    Its two workers make the real batches and drop them. It keeps no state, and would survive nothing.
    """
    torch.set_num_threads(1)
    make_dataset, batch_size, collate, pace, _ = TRAINER_ROWS[row]
    dataset = make_dataset(None)
    buffers = []
    batch = collate([dataset[index] for index in range(batch_size)])
    pickled = dump_batch(batch, lambda owner, address, size: buffers.append(bytearray(size)))
    group = 8 if pace < 0.002 else 1  # as the loader sends them
    ends = [start_bare_worker(dataset, collate) for _ in range(2)]
    order = itertools.chain.from_iterable(
        torch.randperm(len(dataset)).split(batch_size) for _ in itertools.count()
    )

    def ask(end):
        end.send_bytes(pickle.dumps([indices.tolist() for indices in itertools.islice(order, group)]))

    for end in ends * 2:
        ask(end)
    count, start, deadline = 0, time.process_time(), time.perf_counter() + 2
    turns = itertools.cycle(ends)
    while time.perf_counter() < deadline:
        end = next(turns)
        os.read(end.fileno(), 1)
        ask(end)
        for _ in range(group):
            pickle.loads(pickled, buffers=buffers)
        count += group
    return (time.process_time() - start) / count


def start_bare_worker(dataset, collate):
    ours, theirs = multiprocessing.Pipe()
    if os.fork() == 0:
        try:
            ours.close()
            while True:
                for indices in pickle.loads(theirs.recv_bytes()):
                    collate([dataset[index] for index in indices])
                os.write(theirs.fileno(), b".")
        finally:
            os._exit(0)
    theirs.close()
    return ours


def trainer():
    for row, (*_, target) in TRAINER_ROWS.items():
        floors = [in_fresh_process(bare_seconds, row) * 1000 for _ in range(ROUNDS)]
        print(f"trainer's CPU for a batch of {row}, floor: {spread(floors, '.3f')} ms")
        for sleeping in (0, 2, 32):
            costs = [in_fresh_process(trainer_seconds, row, sleeping) * 1000 for _ in range(ROUNDS)]
            workers = f"{sleeping} sleeping workers" if sleeping else "its own 2 workers"
            print(
                f"trainer's CPU for a batch of {row}, {workers}: {spread(costs, '.3f')} ms (target {target})"
            )


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


PARTS = {part.__name__: part for part in (stragglers, threads, epoch_gap, trainer)}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
