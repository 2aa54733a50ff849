"""Measures one row: checks that the contenders agree, then alternates them in fresh processes."""

import contextlib
import importlib
import itertools
import multiprocessing
import os
import pkgutil
import signal
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks import workloads


def all_workloads():
    found = {}
    for module in pkgutil.iter_modules(workloads.__path__):
        for workload in importlib.import_module(f"{workloads.__name__}.{module.name}").WORKLOADS:
            found[workload.name] = workload
    return found


def measure_row(workload, folder, rounds, only=None):
    """The best setting of each family, its median rate and CPU time, and our ratio in each round."""
    names = [name for name in workload.contenders if not only or any(part in name for part in only)]
    _check_agreement(workload, folder, names)
    families = {}
    for name in names:
        families.setdefault(name.partition("/")[0], []).append(name)

    def timed(name, seconds):
        _warm(folder)
        return in_fresh_process(_rate, workload.name, name, folder, seconds)

    chosen = [
        max(settings, key=lambda name: timed(name, workload.seconds / 2)) if settings[1:] else settings[0]
        for settings in families.values()
    ]
    runs, floors = {name: [] for name in chosen}, []
    for number in range(rounds):
        for name in chosen if number % 2 == 0 else reversed(chosen):
            runs[name].append(timed(name, workload.seconds))
        if workload.floor:
            floors.append(in_fresh_process(_floor_rate, workload.name, folder))
    contenders = {
        name: {
            "rates": [round(rate, 1) for rate, _ in results],
            "rate": statistics.median(rate for rate, _ in results),
            "cpu_us": statistics.median(cpu for _, cpu in results),
        }
        for name, results in runs.items()
    }
    floor = {"floor": statistics.median(floors)} if floors else {}
    return {"target": workload.target, "contenders": contenders, **floor, **_ratios(workload, contenders)}


def in_fresh_process(function, *arguments):
    """`function(*arguments)` in a new process, forked from a server that has only imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "numpy", "psutil"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(sender, function, arguments))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        raise RuntimeError(f"{function.__name__}{arguments} failed") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its own group: the contender and its workers
        process.join()


def _warm(folder):
    """Some systems take idle files out of the page cache within minutes."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def _answer(sender, function, arguments):
    os.setpgid(0, 0)
    multiprocessing.set_start_method("fork", force=True)
    sender.send(function(*arguments))
    signal.pause()


def _ratios(workload, contenders):
    by_family = {name.partition("/")[0]: name for name in contenders}
    peers = [name for family, name in by_family.items() if not family.startswith("batchwell")]
    if "batchwell" not in by_family or not peers:
        return {}
    against = by_family.get(workload.against) or max(peers, key=lambda name: contenders[name]["rate"])
    pairs = zip(contenders[by_family["batchwell"]]["rates"], contenders[against]["rates"], strict=True)
    ratios = [our / their for our, their in pairs]
    return {"against": against, "ratio": statistics.median(ratios), "spread": [min(ratios), max(ratios)]}


def _check_agreement(workload, folder, names):
    prints = {name: in_fresh_process(_fingerprint, workload.name, name, folder) for name in names}
    exact, close = prints[names[0]]
    for name, (other_exact, other_close) in prints.items():
        if other_exact != exact or not np.allclose(
            other_close, close, workload.tolerance, workload.tolerance
        ):
            sys.exit(f"{workload.name}: {name} and {names[0]} differ:\n{prints[name]}\n{prints[names[0]]}")


def _fingerprint(row, name, folder):
    workload = all_workloads()[row]
    _fingerprint.stream = iter(workload.contenders[name](folder, False))  # kept: peers are slow to stop
    return workload.fingerprint(list(itertools.islice(_fingerprint.stream, workload.checked_batches)))


def _rate(row, name, folder, seconds):
    """Samples per second after a warm-up, and microseconds of CPU per sample in all processes."""
    workload = all_workloads()[row]
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: workload.cores])
    loader = workload.contenders[name](folder, True)
    _rate.stream = stream = itertools.chain.from_iterable(itertools.repeat(loader))
    for _ in range(workload.warm_batches):
        next(stream)
    cpu, start, samples = _cpu_seconds(), time.perf_counter(), 0
    for batches, batch in enumerate(stream, 1):
        samples += _sample_count(batch)
        elapsed = time.perf_counter() - start
        # Enough batches that those already prefetched at the start do not matter much.
        is_enough = elapsed >= seconds and (batches >= 24 or elapsed >= 4 * seconds)
        if is_enough and (not workload.whole_epochs or batches % len(loader) == 0):
            break
    return samples / elapsed, (_cpu_seconds() - cpu) / samples * 1e6


def _floor_rate(row, folder):
    """Samples per second of one process for each core, which hand nothing over."""
    torch.set_num_threads(1)
    work, rates = all_workloads()[row].floor(folder), multiprocessing.SimpleQueue()
    cores = len(os.sched_getaffinity(0))
    together = multiprocessing.Barrier(cores)

    def run(number):
        for _ in range(20 * number + 5):  # warms up, and keeps the processes from reading the same samples
            work()
        together.wait()
        start, samples = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < 1:
            samples += work()
        rates.put(samples / elapsed)

    for number in range(cores):
        multiprocessing.Process(target=run, args=(number,)).start()
    return sum(rates.get() for _ in range(cores))


def _sample_count(batch):
    if isinstance(batch, list) and isinstance(batch[0], dict):  # a list of samples
        return len(batch)
    while isinstance(batch, list | tuple | dict):
        batch = next(iter(batch.values() if isinstance(batch, dict) else batch))
    return len(batch)


def _cpu_seconds():
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (me, *me.children(recursive=True)))
