"""The last lines of an error: what to do next. Each is offered only where it can help."""

from __future__ import annotations

import importlib.util
import shlex

from batchwell.workers.failures.exceptions import summarize
from batchwell.workers.failures.messages import MAYBE_HELD_LOCK
from batchwell.workers.failures.report import WrittenReport
from batchwell.workers.task import COLLATING, READING_BATCH, Failure

_NO_LMDB_LOCKS = "Open the database with readonly=True, lock=False, or use batchwell.lmdb.Records."
_ADVICE_BY_SYMPTOM = {
    "MDB_READERS_FULL": f"LMDB has run out of reader slots. {_NO_LMDB_LOCKS}",
    "MDB_BAD_RSLOT": f"LMDB's reader slots do not survive a fork. {_NO_LMDB_LOCKS}",
    "already open in this process": "LMDB allows one open per process, and a forked worker inherits the "
    "trainer's. Close the earlier one before iterating, keep using it (opened with readonly=True, "
    "lock=False), or use batchwell.lmdb.Records.",
    "Cannot re-initialize CUDA in forked": "Keep the dataset on the CPU, or pass "
    'multiprocessing_context="spawn".',
}
_OUTAGE = "No sample is at fault. The loader's state is good: resume from it when the storage can be read."
_MISSING_PLUGIN = "hdf5/lib/plugin"


def advice_on_cause(failure: Failure) -> str:
    """For a well-known fault of the set-up, which no replay shows and no skipping cures. Otherwise empty."""
    if failure.kind != "exception":
        return ""
    if failure.is_outage:
        return _OUTAGE
    summary = summarize(failure.error)
    if _MISSING_PLUGIN in summary:
        return _advice_on_plugin()
    return "\n".join(advice for symptom, advice in _ADVICE_BY_SYMPTOM.items() if symptom in summary)


def possible_causes(failure: Failure) -> list[str]:
    """Those that the loader can neither prove nor rule out."""
    follows_another_death = failure.restarts_before >= failure.attempts  # one that was not this sample's
    if follows_another_death:
        return [MAYBE_HELD_LOCK]
    return []


def replaying(failure: Failure, report: WrittenReport | None) -> list[str]:
    """For a batch of a map-style dataset. A replay reads and collates it, and does nothing more."""
    is_met_again = failure.cursor >= 0 or failure.cursor in (READING_BATCH, COLLATING)
    if report is None or not is_met_again or "indices" in report.lacks:
        return []
    command = f"batchwell replay {shlex.quote(report.path)}"
    if report.lacks:
        command += " --dataset FILE.py:factory"
    return [f"Rerun it alone:  {command}"]


def passing_over(failure: Failure, on_error: str, max_errors: int | None) -> list[str]:
    """For a batch of a map-style dataset. Only a failure in one sample can be passed over."""
    if failure.cursor < 0:
        return []
    if on_error != "raise":
        return [f'on_error="{on_error}" needed another sample in its place, and found none that can be read.']
    options = 'on_error="skip"'
    if max_errors == 0:
        options += ", max_errors=None"
    return [f"Train past it:   DataLoader(..., {options})"]


def _advice_on_plugin() -> str:
    if importlib.util.find_spec("hdf5plugin") is None:
        return "This file needs a compression plugin: pip install hdf5plugin"
    return "This file needs a filter that hdf5plugin lacks. Set HDF5_PLUGIN_PATH to a folder that has it."
