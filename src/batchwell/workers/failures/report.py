"""The JSON report of a fatal failure, from which `batchwell replay` reruns it. A stored format."""

from __future__ import annotations

import base64
import io
import json
import operator
import os
import platform
import sys
import time
import uuid
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from batchwell.base.errors import DataError
from batchwell.base.version import __version__
from batchwell.base.wrappers import sample_name
from batchwell.memory.containers import SharedList
from batchwell.storage.cache_folder import cache_folder, write_private
from batchwell.workers.failures import messages
from batchwell.workers.failures.exceptions import format_stack
from batchwell.workers.failures.stacks import readable_stack
from batchwell.workers.task import PHASES, Failure, Recipe, Task

FORMAT, VERSION = "batchwell-report", 1
MOST_REPORTS = 50
MOST_PICKLED_BYTES = 512 << 10
_MOST_REPORT_BYTES = 64 << 20
_MOST_TEXT = 20_000


def write_report(recipe: Recipe, settings: dict[str, Any], task: Task | None, failure: Failure) -> str | None:
    """The report's path, or None if it could not be written: that must never hide the failure itself."""
    try:
        folder = cache_folder("reports")
        path = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}.json"
        write_private(path, json.dumps(_describe(recipe, settings, task, failure), indent=1).encode())
    except Exception:
        return None
    try:
        for old in sorted(folder.glob("*.json"), key=lambda each: each.stat().st_mtime_ns)[:-MOST_REPORTS]:
            old.unlink(missing_ok=True)
    except OSError:  # another rank is pruning too
        pass
    return str(path)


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


_OPTIONAL_TEXT = (str, type(None))
_SHAPE: dict[str, Any] = {
    "failure": {"kind": str, "cause": str, "row": (int, type(None)), "worker": (int, type(None))},
    "loader": {"num_workers": int, "batched": bool, "base_seed": int, "seed": (int, type(None))},
    "key": [int],
    "positions": [int],
    "indices": (list, type(None)),
    "rebuild": {"folder": str, "sys_path": [str], "problems": [str]},
    "pickles": dict.fromkeys(("dataset", "collate_fn", "worker_init_fn", "indices"), _OPTIONAL_TEXT),
}


def _matches(value: Any, expected: Any) -> bool:
    if isinstance(expected, dict):
        return isinstance(value, dict) and all(
            _matches(value.get(key, ...), expected[key]) for key in expected
        )
    if isinstance(expected, list):
        return isinstance(value, list) and all(_matches(item, expected[0]) for item in value)
    return isinstance(value, expected)


def _describe(
    recipe: Recipe, settings: dict[str, Any], task: Task | None, failure: Failure
) -> dict[str, Any]:
    indices = None if task is None else _plain(task.indices)
    is_default = recipe.collate_fn is (default_collate if recipe.batched else default_convert)
    parts = {
        "dataset": recipe.dataset,
        "collate_fn": None if is_default else recipe.collate_fn,
        "worker_init_fn": recipe.worker_init_fn,
    }
    pickles: dict[str, str | None] = dict.fromkeys([*parts, "indices"])
    problems = []
    if task is not None and indices is None:
        parts["indices"] = list(task.indices)
    for name, part in parts.items():
        try:
            pickles[name] = None if part is None else _bounded_pickle(part)
        except Exception as error:
            problems.append(f"{name}: {error}")
    if failure.kind == "exception":
        stack = failure.stack or format_stack(failure.error)
    else:
        stack = readable_stack(failure.stack)
    libraries = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }
    return {
        "format": FORMAT,
        "version": VERSION,
        "versions": {"batchwell": __version__, **libraries},
        "failure": {
            "kind": failure.kind,
            "cause": messages.describe_cause(failure)[:_MOST_TEXT],
            "phase": PHASES.get(failure.cursor, "while reading a sample"),
            "row": failure.cursor if failure.cursor >= 0 else None,
            "worker": failure.worker,
            "attempts": failure.attempts,
        },
        "sample": {
            "index": (_plain([failure.index]) or [None])[0],
            "name": None
            if task is None or failure.index is None
            else sample_name(recipe.dataset, failure.index),
        },
        "stack": stack[-_MOST_TEXT:],
        "loader": {**settings, "batched": recipe.batched, "base_seed": recipe.base_seed},
        "seed": settings["seed"],
        "epoch": settings["epoch"],
        "key": [] if task is None else list(task.key),
        "positions": [] if task is None else list(task.positions),
        "indices": indices,
        "rebuild": {"folder": os.getcwd(), "sys_path": list(map(str, sys.path)), "problems": problems},
        "pickles": pickles,
    }


def _plain(indices: Any) -> list[Any] | None:
    try:
        return [index if isinstance(index, str) else operator.index(index) for index in indices]
    except TypeError:
        return None


def _bounded_pickle(item: Any) -> str:
    import cloudpickle

    from batchwell.workers.processes.handles import reduce_handle

    too_large = ValueError(f"larger than {MOST_PICKLED_BYTES >> 10} KiB")

    class Bounded(io.BytesIO):
        def write(self, data: Any) -> int:
            if self.tell() + memoryview(data).nbytes > MOST_PICKLED_BYTES:
                raise too_large
            return super().write(data)

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            # These would be copied whole before the first byte is written.
            size = part.untyped_storage().nbytes() if isinstance(part, torch.Tensor) else 0
            size = part.nbytes if isinstance(part, np.ndarray | SharedList) else size
            if size > MOST_PICKLED_BYTES:
                raise too_large
            reduced = reduce_handle(part)
            return super().reducer_override(part) if reduced is NotImplemented else reduced

    stream = Bounded()
    Pickler(stream, 5).dump(item)
    return base64.b64encode(stream.getvalue()).decode()
