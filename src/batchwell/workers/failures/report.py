"""The JSON report of a fatal failure, from which `batchwell replay` reruns it. A stored format."""

from __future__ import annotations

import contextlib
import json
import operator
import os
import platform
import sys
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from batchwell.base.errors import DataError
from batchwell.base.version import __version__
from batchwell.base.wrappers import sample_name
from batchwell.storage.cache_folder import cache_folder, write_private
from batchwell.workers.failures import messages
from batchwell.workers.failures.exceptions import format_stack
from batchwell.workers.failures.stacks import readable_stack
from batchwell.workers.task import PHASES, Failure, Recipe, Task

FORMAT, VERSION = "batchwell-report", 1
MOST_REPORTS = 50
_MOST_REPORT_BYTES = 64 << 20
_MOST_TEXT = 20_000
_PICKLED_PARTS = ("dataset", "collate_fn", "worker_init_fn", "indices")
_NONE = type(None)
_COUNT, _SEED = range(1 << 31), range(1 << 63)
# What `replay` relies on. A list of one item stands for any number of such, and a tuple for any one of its.
_SHAPE: dict[str, Any] = {
    "failure": {"kind": str, "cause": str, "row": (_COUNT, _NONE), "worker": (_COUNT, _NONE)},
    "loader": {
        "num_workers": _COUNT,
        "batched": bool,
        "base_seed": _SEED,
        "seed": (int, _NONE),
        "sample_timeout": (int, float, _NONE),
    },
    "key": [int],
    "positions": [int],
    "indices": (list, _NONE),
    "rebuild": {"folder": str, "sys_path": [str], "problems": [str]},
    "pickles": dict.fromkeys(_PICKLED_PARTS, (str, _NONE)),
}


class WrittenReport(NamedTuple):
    """A report on disk."""

    path: str
    lacks: list[str]
    """The names of the user's objects that a replay needs, and that could not be pickled."""


def write_report(
    recipe: Recipe, settings: dict[str, Any], task: Task | None, failure: Failure
) -> WrittenReport | None:
    """None if it could not be written: that must never hide the failure itself."""
    try:
        folder = cache_folder("reports")
        path = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}.json"
        report = _describe(recipe, settings, task, failure)
        write_private(path, json.dumps(report, indent=1).encode())
    except Exception:
        return None
    _remove_oldest(folder)
    return WrittenReport(str(path), list(pickling_problems(report)))


def pickling_problems(report: dict[str, Any]) -> dict[str, str]:
    """Why each of the user's objects that the report lacks could not be pickled."""
    return dict(problem.partition(": ")[::2] for problem in report["rebuild"]["problems"])


def read_report(path: str) -> dict[str, Any]:
    """A report whose fields have the types that `replay` relies on. Nothing is unpickled here."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_REPORT_BYTES + 1)
        if len(content) > _MOST_REPORT_BYTES:
            raise ValueError(f"it is larger than {_MOST_REPORT_BYTES >> 20} MiB")
        report = json.loads(content)
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"{path}: cannot be read as a failure report: {error}") from None
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise DataError(f"{path}: not a batchwell failure report")
    if report.get("version") != VERSION:
        raise DataError(f"{path}: report version {report.get('version')!r} needs a newer batchwell")
    for name, expected in _SHAPE.items():
        if not _matches(report.get(name, ...), expected):
            raise DataError(f"{path}: the report's {name!r} is damaged")
    return report


def _remove_oldest(folder: Path) -> None:
    with contextlib.suppress(OSError):  # another rank is removing them too
        by_age = sorted(folder.glob("*.json"), key=lambda each: each.stat().st_mtime_ns)
        for old in by_age[:-MOST_REPORTS]:
            old.unlink(missing_ok=True)


def _matches(value: Any, expected: Any) -> bool:
    """`expected` is a part of `_SHAPE`. What is missing is passed as `...`, which matches nothing."""
    if isinstance(expected, dict):
        if not isinstance(value, dict):
            return False
        return all(_matches(value.get(key, ...), part) for key, part in expected.items())
    if isinstance(expected, list):
        return isinstance(value, list) and all(_matches(item, expected[0]) for item in value)
    if isinstance(expected, tuple):
        return any(_matches(value, each) for each in expected)
    if isinstance(expected, range):
        return isinstance(value, int) and value in expected
    return isinstance(value, expected)


def _describe(
    recipe: Recipe, settings: dict[str, Any], task: Task | None, failure: Failure
) -> dict[str, Any]:
    pickles, problems = _pickles(recipe, task)
    return {
        "format": FORMAT,
        "version": VERSION,
        "versions": {
            "batchwell": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        },
        "failure": {
            "kind": failure.kind,
            "cause": messages.describe_cause(failure)[:_MOST_TEXT],
            "phase": PHASES.get(failure.cursor, "while reading a sample"),
            "row": failure.cursor if failure.cursor >= 0 else None,
            "worker": failure.worker,
            "attempts": failure.attempts,
        },
        "sample": _sample(recipe, task, failure),
        "stack": _stack(failure)[-_MOST_TEXT:],
        "loader": {**settings, "batched": recipe.batched, "base_seed": recipe.base_seed},
        "seed": settings["seed"],
        "epoch": settings["epoch"],
        **_batch(task),
        "rebuild": {"folder": os.getcwd(), "sys_path": list(map(str, sys.path)), "problems": problems},
        "pickles": pickles,
    }


def _sample(recipe: Recipe, task: Task | None, failure: Failure) -> dict[str, Any]:
    sample = dict.fromkeys(("index", "name"))
    if plain := _plain([failure.index]):
        sample["index"] = plain[0]
    if task is not None and failure.index is not None:
        sample["name"] = sample_name(recipe.dataset, failure.index)
    return sample


def _stack(failure: Failure) -> str:
    if failure.kind == "exception":
        return failure.stack or format_stack(failure.error)
    return readable_stack(failure.stack)


def _batch(task: Task | None) -> dict[str, Any]:
    if task is None:
        return {"key": [], "positions": [], "indices": None}
    return {"key": list(task.key), "positions": list(task.positions), "indices": _plain(task.indices)}


def _pickles(recipe: Recipe, task: Task | None) -> tuple[dict[str, str | None], list[str]]:
    """The user's objects that `replay` needs, and a line for each that could not be pickled."""
    from batchwell.workers.failures.small_pickles import small_pickle  # loads cloudpickle

    parts = {"dataset": recipe.dataset}
    default = default_collate if recipe.batched else default_convert
    if recipe.collate_fn is not default:
        parts["collate_fn"] = recipe.collate_fn
    if recipe.worker_init_fn is not None:
        parts["worker_init_fn"] = recipe.worker_init_fn
    if task is not None and _plain(task.indices) is None:
        parts["indices"] = list(task.indices)
    pickles: dict[str, str | None] = dict.fromkeys(_PICKLED_PARTS)
    problems = []
    for name, part in parts.items():
        try:
            pickles[name] = small_pickle(part)
        except Exception as error:
            problems.append(f"{name}: {error}")
    return pickles, problems


def _plain(indices: Any) -> list[int | str] | None:
    """As JSON can hold them, or None if it cannot."""
    try:
        return [index if isinstance(index, str) else operator.index(index) for index in indices]
    except TypeError:
        return None
