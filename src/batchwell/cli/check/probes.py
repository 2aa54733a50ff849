"""The tests of `batchwell check`. Each runs in a fresh copy of the process that built the dataset."""

from __future__ import annotations

import itertools
import multiprocessing.managers
import multiprocessing.synchronize
import re
import sys
import warnings
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

import batchwell
from batchwell.cli.check.batches import are_equal, first_nan
from batchwell.cli.check.subject import Subject, epochs
from batchwell.memory.limits import usable_cores
from batchwell.workers.holdings.stored_generators import WHAT_A_COPY_DOES, GeneratorWatch
from batchwell.workers.holdings.walk import held_objects
from batchwell.workers.processes.shipment import Shipment

_COMPARED_BATCHES = 8
_COMPARED_SAMPLES = 16  # of a stream
_LONG_CONTAINER = 200_000
_GROWTH = 8 << 20  # in each of two successive intervals
_WASTEFUL = 8.0
_LOCKS = (multiprocessing.synchronize.SemLock, multiprocessing.managers.AcquirerProxy)  # type: ignore[attr-defined]

Severity = Literal["fault", "advice"]


class Finding(NamedTuple):
    """One thing that is wrong, or could be better."""

    severity: Severity
    check: str
    message: str
    fix: str


def samples(subject: Subject) -> list[Finding]:
    """Whether it can be read at all, and without NaN or warnings."""
    loader = subject.loader(1)
    findings: list[Finding] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", batchwell.BatchwellWarning)
        try:
            for batch in subject.for_a_while(loader):
                if not findings and (found := first_nan(loader, batch)):
                    findings.append(Finding("fault", "nan", found, "Repair or drop such samples."))
        except Exception as error:
            findings.append(_failure(error))
    if not loader.stats().batches and not findings:
        findings.append(Finding("fault", "samples", "There are no batches.", "Check the paths and filters."))
    texts = [str(each.message) for each in caught if each.category is batchwell.BatchwellWarning]
    texts = [text for text in texts if WHAT_A_COPY_DOES not in text]  # `generators` tells of that
    return findings + [Finding("advice", "warnings", text, "As it says.") for text in dict.fromkeys(texts)]


def generators(subject: Subject) -> list[Finding]:
    """Random generators that the dataset holds and draws from."""
    watch = GeneratorWatch(subject.dataset, subject.arguments.get("collate_fn"))
    if not watch.has_found_any:
        return []
    subject.read_here(2)
    used = watch.drawn_from()
    severity: Severity = "advice" if subject.arguments["worker_init_fn"] else "fault"  # it may seed them anew
    problem = (
        "is a random generator stored on the dataset. Every worker gets a copy in the same "
        "state, so workers and epochs repeat each other's draws."
    )
    fix = "Draw from batchwell.rng() inside __getitem__ instead."
    return [Finding(severity, "generators", f"{place} {problem}", fix) for place in used]


def workers(subject: Subject) -> list[Finding]:
    """Whether the number of workers changes the samples, or what was read before them does."""
    if subject.is_stream:
        return _unsplit_stream(subject)
    subject = subject.with_fixed_order(_COMPARED_BATCHES)
    forked = list(subject.for_a_while(itertools.islice(subject.loader(2), _COMPARED_BATCHES)))
    if subject.may_need_a_worker:
        return []
    subject.read_one_sample()
    alone = subject.loader(0)
    for theirs, ours in zip(forked, alone, strict=False):
        if not are_equal(theirs, ours):
            assert alone.last_batch is not None
            indices = alone.last_batch.indices
            message = f"With the same seed, samples {indices} depend on the worker or on what it read before."
            fix = "Keep no state that changes in __getitem__, and draw random numbers from batchwell.rng()."
            return [Finding("fault", "workers", message, fix)]
    return []


def spawn(subject: Subject) -> list[Finding]:
    """Whether the dataset reaches a worker that is not forked."""
    try:
        next(iter(subject.loader(1, multiprocessing_context="spawn", sample_timeout=None)))
    except Exception as error:
        culprits = [place for place, item in held_objects(subject.dataset) if _refusal(item) == str(error)]
        what = max(culprits, key=len, default="The dataset")  # the innermost
        message = f"{what} does not reach a spawned worker (macOS, Windows, Python 3.14): {headline(error)}"
        severity: Severity = "advice" if subject.start_method == "fork" else "fault"
        return [Finding(severity, "spawn", message, "Make it on first use in each worker, not in __init__.")]
    return []


def memory(subject: Subject) -> list[Finding]:
    """What makes a worker's own memory grow."""
    long = [place for place, item in held_objects(subject.dataset) if _is_long_container(item)]
    if long:  # they would explain any growth
        fix = "Wrap it in batchwell.SharedList or SharedDict."
        messages = (f"Each worker slowly copies {place} as it reads it." for place in long)
        return [Finding("advice", "memory", message, fix) for message in messages]
    first, second, third = sizes = _worker_sizes(subject)
    if min(second - first, third - second) <= _GROWTH:
        return []
    mebibytes = " to ".join(str(size >> 20) for size in sizes)
    message = f"A worker's own memory keeps growing: {mebibytes} MiB."
    return [Finding("fault", "memory", message, "Bound or remove what __getitem__ caches or collects.")]


def hdf5(subject: Subject) -> list[Finding]:
    """Rows that are read through h5py from chunks that span many."""
    wastes: dict[str, float] = {}
    subject.read_here(1)  # the dataset may import h5py only now
    if (h5py := sys.modules.get("h5py")) is None:
        return []
    read = h5py.Dataset.__getitem__

    def watched(dataset: Any, selection: Any, *rest: Any, **more: Any) -> Any:
        first = selection[0] if isinstance(selection, tuple) and selection else selection
        if dataset.chunks and isinstance(first, int | np.integer) and dataset.nbytes > 1 << 20:
            wastes[f"{dataset.name} in {dataset.file.filename}"] = batchwell.hdf5.read_waste(dataset)
        return read(dataset, selection, *rest, **more)

    h5py.Dataset.__getitem__ = watched
    subject.read_here(1)
    fix = "Read it through batchwell.hdf5.Rows or hdf5.File, or copy it with `batchwell rechunk`."
    findings = []
    for name, waste in wastes.items():
        if waste >= _WASTEFUL:
            message = f"One row of {name} decodes {waste:,.0f} times its size: its chunks span rows."
            findings.append(Finding("advice", "hdf5", message, fix))
    return findings


def locks(subject: Subject) -> list[Finding]:
    """Locks that would stop the other workers once one is killed."""
    places = [place for place, item in held_objects(subject.dataset) if isinstance(item, _LOCKS)]
    problem = "is a lock between processes; a killed worker leaves it held."
    fix = "Do without it (lock=False for a shared Value), or use fcntl.flock, which the system releases."
    return [Finding("advice", "locks", f"{place} {problem}", fix) for place in places]


def worker_counts() -> list[int]:
    """Those at which `rate` is worth measuring on this machine."""
    return [count for count in (0, 1, 2, 4, 8, 16, 32) if count <= usable_cores()]


def rate(subject: Subject, loader_class: type, count: int) -> float:
    """Batches per second after the first."""
    options = dict(subject.arguments)
    if loader_class is batchwell.DataLoader:
        options.update(subject.tolerance)
    loader = loader_class(subject.dataset, num_workers=count, persistent_workers=count > 0, **options)
    return subject.rate_of(loader)


def _failure(error: Exception) -> Finding:
    text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
    message = headline(error)
    if where := re.search(r"^Raised .*", text, re.MULTILINE):
        message += f" {where[0]}"
    if "in collate_fn" in message:
        fix = "Give all samples the same structure and shapes, or check a loader that has your collate_fn."
        return Finding("fault", "collate", message, fix)
    fix = "Repair the sample."
    if "Train past it:" in text:  # the loader knows which remedies apply
        fix = 'Repair the sample, or pass on_error="skip".'
    if command := re.search(r"^Rerun it alone: +(.*)", text, re.MULTILINE):
        fix += f" Rerun it with `{command[1]}`."
    return Finding("fault", "samples", message, fix)


def _unsplit_stream(subject: Subject) -> list[Finding]:
    """Two workers take turns, so such a stream gives each sample twice in a row."""
    loader = subject.loader(2, batch_size=None, drop_last=False, collate_fn=None)
    first = list(itertools.islice(loader, _COMPARED_SAMPLES))
    if len(first) < 2 or are_equal(first[0], first[-1]):  # a constant stream tells nothing
        return []
    if not all(map(are_equal, first[::2], first[1::2])):
        return []
    message = "Both workers give the same samples, so each sample comes once per worker."
    return [Finding("fault", "workers", message, "Split the stream by torch.utils.data.get_worker_info().")]


def headline(error: Exception) -> str:
    """Its type and its first line."""
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _refusal(item: Any) -> str | None:
    """Why `item` cannot be sent to a spawned worker."""
    try:
        Shipment(item)
    except Exception as error:
        return str(error)
    return None


def _is_long_container(item: Any) -> bool:
    return isinstance(item, list | tuple | dict) and len(item) >= _LONG_CONTAINER


def _worker_sizes(subject: Subject) -> list[int]:
    """One worker's private bytes after each of three intervals, of which the first is warming up."""
    loader = subject.loader(1, persistent_workers=True)
    batches, sizes = epochs(loader), []
    for _ in range(3):
        for _ in subject.for_a_while(batches):
            pass
        sizes.append(sum(map(_private_bytes, loader.stats().worker_memory)))
    return sizes


def _private_bytes(pid: int) -> int:
    """0 where the system does not tell."""
    status = Path(f"/proc/{pid}/status")
    if status.exists() and (found := re.search(r"RssAnon:\s*(\d+)", status.read_text())):
        return int(found[1]) << 10
    return 0
