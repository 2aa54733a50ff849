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
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

import batchwell
from batchwell.base.limits import usable_cores
from batchwell.workers.inherited_files import held_objects
from batchwell.workers.messages import describe_sample
from batchwell.workers.shipping import Shipment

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


@dataclass(frozen=True)
class Subject:
    dataset: Any
    arguments: dict[str, Any]
    """How the user's loader batches, in terms that torch's loader takes too."""
    start_method: str
    seconds: float
    timeout: float

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset)

    def loader(self, workers: int, **changes: Any) -> batchwell.DataLoader[Any]:
        patience = {"sample_timeout": self.timeout, "retries": 0} if workers else {}
        options: dict[str, Any] = {**self.arguments, **patience, "num_workers": workers, "seed": 0, **changes}
        return batchwell.DataLoader(self.dataset, **options)

    def for_a_while(self, batches: Any, least: int = 2) -> Iterator[Any]:
        deadline = time.monotonic() + self.seconds
        for count, batch in enumerate(batches, 1):
            yield batch
            if count >= least and time.monotonic() > deadline:
                return


def samples(subject: Subject) -> list[Finding]:
    findings: dict[str, Finding] = {}
    loader = subject.loader(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", batchwell.BatchwellWarning)
        try:
            for batch in subject.for_a_while(loader):
                if "nan" not in findings and (found := _first_nan(subject, loader, batch)):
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
    for _ in itertools.islice(subject.loader(0), 2 if before else 0):
        pass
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
        if not pairs or not all(_equal(*pair) for pair in pairs) or _equal(first[0], first[-1]):
            return []
        message = "Both workers give the same samples, so each sample comes once per worker."
        return [
            Finding("fault", "workers", message, "Split the stream by torch.utils.data.get_worker_info().")
        ]
    forked = list(subject.for_a_while(itertools.islice(subject.loader(2), _COMPARED_BATCHES)))
    alone = subject.loader(0)
    if subject.arguments["worker_init_fn"] is not None:
        return []  # the dataset may not be meant to work without it
    for theirs, ours in zip(forked, alone, strict=False):
        if not _equal(theirs, ours):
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
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for _ in range(3):  # the first interval is warming up
        for _ in subject.for_a_while(batches):
            pass
        sizes.append(_private_bytes(*loader.stats().worker_memory))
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
    batches = iter(subject.loader(0))
    next(batches, None)  # the dataset may import h5py only now
    if (h5py := sys.modules.get("h5py")) is None:
        return []
    read = h5py.Dataset.__getitem__

    def watched(dataset: Any, selection: Any, *rest: Any, **more: Any) -> Any:
        first = selection[0] if isinstance(selection, tuple) and selection else selection
        if dataset.chunks and isinstance(first, int | np.integer) and dataset.nbytes > 1 << 20:
            wastes[f"{dataset.name} in {dataset.file.filename}"] = batchwell.hdf5.read_waste(dataset)
        return read(dataset, selection, *rest, **more)

    h5py.Dataset.__getitem__ = watched
    next(iter(subject.loader(0)), None)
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
    loader = loader_class(
        subject.dataset, num_workers=count, persistent_workers=count > 0, **subject.arguments
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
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


def _leaves(item: Any, place: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    held = (
        item
        if isinstance(item, Mapping)
        else dict(enumerate(item))
        if isinstance(item, list | tuple)
        else None
    )
    if held is None and not isinstance(item, torch.Tensor | type):
        held = getattr(item, "__dict__", None) or None
    if held is None or depth > 32:
        yield place, item
    else:
        for key, part in held.items():
            yield from _leaves(part, f"{place}[{key!r}]", depth + 1)


def _first_nan(subject: Subject, loader: Any, batch: Any) -> str | None:
    indices = loader.last_batch.indices
    for place, leaf in _leaves(batch, "batch"):
        if isinstance(leaf, float | np.floating) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"):
            leaf = torch.from_numpy(np.array(leaf, np.float64))
        if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and (bad := leaf.isnan()).any():
            if indices is None or not bad.ndim or len(bad) != len(indices):
                return f"{place} holds NaN, in batch {loader.last_batch.step} (samples {indices})."
            index = indices[int(bad.nonzero()[0, 0])]
            return f"{place} holds NaN, in {describe_sample(subject.dataset, index)}."
    return None


def _equal(one: Any, other: Any) -> bool:
    def content(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            flat = leaf.detach().to_dense().cpu().clone(memory_format=torch.contiguous_format).view(-1)
            return leaf.shape, flat.view(torch.uint8).numpy().tobytes()
        return (
            (leaf.shape, leaf.tobytes())
            if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject
            else repr(leaf)
        )

    first, second = ([(place, content(leaf)) for place, leaf in _leaves(each, "")] for each in (one, other))
    return first == second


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
