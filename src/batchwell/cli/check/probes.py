"""The tests of `batchwell check`. Each runs in a fresh copy of the process that built the dataset."""

from __future__ import annotations

import itertools
import multiprocessing.managers
import multiprocessing.synchronize
import pickle
import random
import re
import sys
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import batchwell
from batchwell.cli.check.batches import are_equal, first_nan
from batchwell.cli.check.subject import Subject, epochs
from batchwell.memory.limits import usable_cores
from batchwell.workers.processes.inherited_files import held_objects
from batchwell.workers.processes.shipment import Shipment

_COMPARED_BATCHES = 8
_LONG_CONTAINER = 200_000
_GROWTH = 8 << 20  # in each of two successive intervals
_WASTEFUL = 8.0
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_LOCKS = (multiprocessing.synchronize.SemLock, multiprocessing.managers.AcquirerProxy)  # type: ignore[attr-defined]


class Finding(NamedTuple):
    severity: str
    """"fault" or "advice"."""
    check: str
    message: str
    fix: str


def samples(subject: Subject) -> list[Finding]:
    findings: dict[str, Finding] = {}
    loader = subject.loader(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", batchwell.BatchwellWarning)
        try:
            for batch in subject.for_a_while(loader):
                if "nan" not in findings and (found := first_nan(loader, batch)):
                    findings["nan"] = Finding("fault", "nan", found, "Repair or drop such samples.")
        except Exception as error:
            findings["error"] = _failure(error)
    if not loader.stats().batches and not findings:
        findings["empty"] = Finding(
            "fault", "samples", "There are no batches.", "Check the paths and filters."
        )
    messages = dict.fromkeys(
        str(each.message) for each in caught if each.category is batchwell.BatchwellWarning
    )
    return [*findings.values(), *(Finding("advice", "warnings", text, "As it says.") for text in messages)]


def generators(subject: Subject) -> list[Finding]:
    def states() -> dict[str, bytes]:
        held = held_objects(subject.dataset)
        chosen = ((place, item) for place, item in held if isinstance(item, _GENERATORS))
        return {place: _state(item) for place, item in chosen if not isinstance(item, random.SystemRandom)}

    before = states()
    if before:
        subject.read_here(2)
    severity = "advice" if subject.arguments["worker_init_fn"] else "fault"  # it may seed them anew
    return [
        Finding(
            severity,
            "generators",
            f"{place} is a random generator stored on the dataset. Every worker gets a copy in the same "
            "state, so workers and epochs repeat each other's draws.",
            "Draw from batchwell.rng() inside __getitem__ instead.",
        )
        for place, state in states().items()
        if before.get(place, state) != state
    ]


def workers(subject: Subject) -> list[Finding]:
    if subject.is_stream:
        first = list(
            itertools.islice(subject.loader(2, batch_size=None, drop_last=False, collate_fn=None), 16)
        )
        pairs = list(zip(first[::2], first[1::2], strict=False))
        if not pairs or not all(are_equal(*pair) for pair in pairs) or are_equal(first[0], first[-1]):
            return []
        message = "Both workers give the same samples, so each sample comes once per worker."
        return [
            Finding("fault", "workers", message, "Split the stream by torch.utils.data.get_worker_info().")
        ]
    subject = subject.with_fixed_order(_COMPARED_BATCHES)
    forked = list(subject.for_a_while(itertools.islice(subject.loader(2), _COMPARED_BATCHES)))
    alone = subject.loader(0)
    if subject.may_need_a_worker:
        return []
    for theirs, ours in zip(forked, alone, strict=False):
        if not are_equal(theirs, ours):
            assert alone.last_batch is not None
            message = (
                f"With the same seed, samples {alone.last_batch.indices} differ between 2 workers and none."
            )
            fix = "Keep no state that changes in __getitem__, and draw random numbers from batchwell.rng()."
            return [Finding("fault", "workers", message, fix)]
    return []


def spawn(subject: Subject) -> list[Finding]:
    try:
        next(iter(subject.loader(1, multiprocessing_context="spawn", sample_timeout=None)))
    except Exception as error:
        culprits = [place for place, item in held_objects(subject.dataset) if _refusal(item) == str(error)]
        what = max(culprits, key=len, default="The dataset")
        message = f"{what} does not reach a spawned worker (macOS, Windows, Python 3.14): {_headline(error)}"
        severity = "advice" if subject.start_method == "fork" else "fault"
        return [Finding(severity, "spawn", message, "Make it on first use in each worker, not in __init__.")]
    return []


def memory(subject: Subject) -> list[Finding]:
    held = held_objects(subject.dataset)
    long = [
        place
        for place, item in held
        if isinstance(item, list | tuple | dict) and len(item) >= _LONG_CONTAINER
    ]
    fix = "Wrap it in batchwell.SharedList or SharedDict."
    findings = [
        Finding("advice", "memory", f"Each worker slowly copies {place} as it reads it.", fix)
        for place in long
    ]
    loader, sizes = subject.loader(1, persistent_workers=True), []
    batches = epochs(loader)
    for _ in range(3):  # the first interval is warming up
        for _ in subject.for_a_while(batches):
            pass
        sizes.append(sum(map(_private_bytes, loader.stats().worker_memory)))
    if not long and min(sizes[1] - sizes[0], sizes[2] - sizes[1]) > _GROWTH:
        message = (
            f"A worker's own memory keeps growing: {' to '.join(f'{size >> 20}' for size in sizes)} MiB."
        )
        findings.append(
            Finding("fault", "memory", message, "Bound or remove what __getitem__ caches or collects.")
        )
    return findings


def hdf5(subject: Subject) -> list[Finding]:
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
    return [
        Finding(
            "advice",
            "hdf5",
            f"One row of {name} decodes {waste:,.0f} times its size: its chunks span rows.",
            fix,
        )
        for name, waste in wastes.items()
        if waste >= _WASTEFUL
    ]


def locks(subject: Subject) -> list[Finding]:
    fix = "Do without it (lock=False for a shared Value), or use fcntl.flock, which the system releases."
    return [
        Finding(
            "advice", "locks", f"{place} is a lock between processes; a killed worker leaves it held.", fix
        )
        for place, item in held_objects(subject.dataset)
        if isinstance(item, _LOCKS)
    ]


def worker_counts() -> list[int]:
    return sorted({0, *(count for count in (1, 2, 4, 8, 16, 32) if count <= usable_cores())})


def rate(subject: Subject, loader_class: Any, count: int) -> float:
    """Batches per second after the first."""
    options = subject.arguments | (subject.tolerance if loader_class is batchwell.DataLoader else {})
    batches = epochs(
        loader_class(subject.dataset, num_workers=count, persistent_workers=count > 0, **options)
    )
    next(batches)
    start = time.perf_counter()
    return sum(1 for _ in subject.for_a_while(batches)) / (time.perf_counter() - start)


def _failure(error: Exception) -> Finding:
    text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
    where = re.search(r"^Raised .*", text, re.MULTILINE)
    replay = f" Rerun it with `batchwell replay {error.report}`." if getattr(error, "report", None) else ""  # type: ignore[attr-defined]
    message = " ".join(filter(None, [text.splitlines()[0], where and where[0]]))
    if "in collate_fn" in message:
        fix = "Give all samples the same structure and shapes, or check a loader that has your collate_fn."
        return Finding("fault", "collate", message, fix)
    return Finding("fault", "samples", message, f'Repair the sample, or pass on_error="skip".{replay}')


def _headline(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _state(generator: Any) -> bytes:
    return (
        generator.get_state().numpy().tobytes()
        if isinstance(generator, torch.Generator)
        else pickle.dumps(generator)
    )


def _refusal(item: Any) -> str | None:
    try:
        Shipment(item)
    except Exception as error:
        return str(error)
    return None


def _private_bytes(pid: int) -> int:
    """0 where the system does not tell."""
    status = Path(f"/proc/{pid}/status")
    found = re.search(r"RssAnon:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) << 10 if found else 0
