"""`batchwell replay`: make the batch of a failure report again, in this process, with the same draws."""

from __future__ import annotations

import argparse
import base64
import faulthandler
import os
import pdb
import pickle
import sys
import threading
import traceback
from typing import Any

from torch.utils import data

from batchwell import DataError
from batchwell.cli.factory import load_factory
from batchwell.libraries import generators
from batchwell.workers.failures.report import pickling_problems, read_report
from batchwell.workers.processes.child import become_worker
from batchwell.workers.processes.status import Status
from batchwell.workers.reading import BatchReader
from batchwell.workers.task import Recipe, Task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the command's arguments."""
    parser.add_argument("report", help="the JSON file that the error names")
    parser.add_argument("--dataset", metavar="FILE.py:factory", help="build the dataset or loader with this")
    parser.add_argument(
        "--pdb", action="store_true", help="debug: at the exception, or else before the sample"
    )
    parser.add_argument("--trust", action="store_true", help="unpickle a report that is not private to you")


def run(arguments: argparse.Namespace) -> int:
    """Exit 1 if the failure happens again, 0 if it does not, 2 if it cannot be tried."""
    try:
        report = read_report(arguments.report)
        recipe, task = _rebuild(report, arguments)
    except DataError as error:
        print(f"batchwell replay: {error}", file=sys.stderr)
        return 2
    failure, settings = report["failure"], report["loader"]
    row = failure["row"]
    subject = f"the batch of samples {task.indices}" if row is None else f"sample {task.indices[row]!r}"
    print(f"Replaying {subject}, epoch {report.get('epoch')}. It failed with: {failure['cause']}", flush=True)
    ours_to_seed = generators.ALL if recipe.seeded else frozenset()
    if settings["num_workers"]:
        ours_to_seed = become_worker(failure["worker"] or 0, recipe)
    if unseeded := sorted(generators.ALL - ours_to_seed):
        print(f"Draws from {', '.join(unseeded)} cannot be repeated; with seed= they can.", flush=True)
    faulthandler.enable()
    if failure["kind"] == "hang" and not arguments.pdb:
        faulthandler.dump_traceback_later(_patience(settings["sample_timeout"]), exit=True)
    reader = BatchReader(recipe, Status(), ours_to_seed)
    if arguments.pdb and failure["kind"] != "exception":
        _stop_at_sample(reader, row)
    failures = reader.read(task).failures
    faulthandler.cancel_dump_traceback_later()
    if not failures:
        print("It did not fail this time.")
        return 0
    traceback.print_exception(failures[-1].error)
    if arguments.pdb:
        pdb.post_mortem(failures[-1].error.__traceback__)
    return 1


def _rebuild(report: dict[str, Any], arguments: argparse.Namespace) -> tuple[Recipe, Task]:
    path, settings, pickles = arguments.report, report["loader"], report["pickles"]
    if not report["key"]:
        raise DataError(
            f"{path}: there is no batch to make again (an iterable dataset, or no sample was running)"
        )
    given = load_factory(arguments.dataset) if arguments.dataset else None
    facts = os.stat(path)
    is_private = os.name != "posix" or (facts.st_uid == os.geteuid() and not facts.st_mode & 0o077)
    problems = pickling_problems(report)
    sys.path += [entry for entry in report["rebuild"]["sys_path"] if is_private and entry not in sys.path]
    if given is None and os.path.isdir(report["rebuild"]["folder"]):
        os.chdir(report["rebuild"]["folder"])  # the dataset may hold relative paths

    def part(name: str) -> Any:
        if isinstance(given, data.DataLoader) and name != "indices":
            return getattr(given, name)
        if given is not None and name == "dataset":
            return given
        if name in problems:
            raise DataError(
                f"{path}: the {name} is not in the report ({problems[name]}).{_how_to_give(name)}"
            )
        if pickles[name] is None:
            return None
        if not (is_private or arguments.trust):
            raise DataError(
                f"{path}: it holds a pickle, which can run code, and is not private to you. See --trust."
            )
        try:
            return pickle.loads(base64.b64decode(pickles[name]))
        except Exception as error:
            raise DataError(f"{path}: cannot rebuild the {name}: {error!r}.{_how_to_give(name)}") from None

    indices = report["indices"] if report["indices"] is not None else part("indices")
    row = report["failure"]["row"]
    if (
        not isinstance(indices, list)
        or len(indices) != len(report["positions"])
        or not 0 <= (row or 0) < len(indices)
    ):
        raise DataError(f"{path}: the report's indices are damaged")
    recipe = Recipe(
        dataset=part("dataset"),
        collate_fn=part("collate_fn")
        or (data.default_collate if settings["batched"] else data.default_convert),
        batched=settings["batched"],
        seeded=settings["seed"] is not None,
        worker_init_fn=part("worker_init_fn"),
        num_workers=settings["num_workers"],
        base_seed=settings["base_seed"],
    )
    on_error = "skip" if settings.get("on_error") == "skip" and row is None else "raise"
    return recipe, Task(tuple(report["key"]), report["positions"], indices, on_error)


def _patience(sample_timeout: float | None) -> float:
    """Seconds until a replay counts as hung. A loader's may be endless, which no timer takes."""
    if sample_timeout is not None and 0 < sample_timeout < threading.TIMEOUT_MAX:
        return sample_timeout
    return 30


def _how_to_give(part: str) -> str:
    """A sentence on how to supply a part that the report cannot, if there is a way."""
    if part == "indices":
        return ""
    what = "dataset" if part == "dataset" else "loader"
    return f" Pass --dataset FILE.py:factory, with a function that returns the {what}."


def _stop_at_sample(reader: BatchReader, row: int | None) -> None:
    """A crash or a hang leaves nothing to examine afterwards, so stop as the dataset begins the sample."""

    def on_call(frame: Any, event: str, argument: Any) -> None:
        is_ours = frame.f_globals.get("__name__", "").startswith(("batchwell.", "torch."))
        cursor = reader.status.cursor[0]
        if (
            not is_ours
            and frame.f_code.co_name.startswith("__getitem")
            and (cursor < 0 or cursor == (row or 0))
        ):
            sys.settrace(None)
            pdb.Pdb().set_trace(frame)
            return frame.f_trace  # type: ignore[no-any-return]
        return None

    sys.settrace(on_call)
