"""What the user reads about a failure: what happened, to what, and what to do next."""

from __future__ import annotations

import linecache
import signal
import sys
from typing import Any

from batchwell.base.errors import WorkerCrashed, WorkerHung
from batchwell.base.wrappers import sample_name
from batchwell.workers.failures.exceptions import PackedError, add_to_message, summarize, unpack_error
from batchwell.workers.failures.stacks import readable_stack, waits_for_lock
from batchwell.workers.processes.launchers import UNGUARDED_MAIN
from batchwell.workers.task import PHASES, STARTING, Failure

HELD_LOCK = (
    "A worker was killed earlier in this run. If it held a lock that this code waits for, that lock stays "
    "held for ever: remove the lock, or use one that the system releases, such as fcntl.flock."
)
_ADD_GUARD = 'Put that code under `if __name__ == "__main__":`.'
_ADVICE_BY_SYMPTOM = {
    "MDB_READERS_FULL": "LMDB has run out of reader slots. Open the database with readonly=True, lock=False, "
    "or use batchwell.lmdb.Records.",
    "MDB_BAD_RSLOT": "LMDB's reader slots do not survive a fork. Open the database with readonly=True, "
    "lock=False, or use batchwell.lmdb.Records.",
    "already open in this process": "LMDB allows one open per process, and a forked worker inherits the "
    "trainer's. Close that one before iterating, keep using it in the workers (opened with readonly=True, "
    "lock=False), or use batchwell.lmdb.Records.",
    "hdf5/lib/plugin": "This file needs a compression plugin: pip install hdf5plugin",
    "Cannot re-initialize CUDA in forked": "Keep the dataset on the CPU and pass device= to the loader, or "
    'pass multiprocessing_context="spawn".',
}


def describe_sample(dataset: Any, index: Any) -> str:
    name = sample_name(dataset, index)
    shown = repr(index) if isinstance(index, str) else str(index)
    return f"sample {shown if len(shown) < 200 else shown[:200] + '…'}" + (f" ({name})" if name else "")


def describe_cause(failure: Failure) -> str:
    """In one line, without the sample."""
    if failure.kind == "exception":
        return summarize(failure.error)
    if failure.kind == "hang":
        return f"no progress for {failure.seconds:.1f} s"
    if (number := signal_of(failure)) is not None:
        return getattr(number, "name", f"signal {number}")
    return "an unknown exit status" if failure.exit_code is None else f"exit code {failure.exit_code}"


def signal_of(failure: Failure) -> int | None:
    if failure.exit_code is None or failure.exit_code >= 0:
        return None
    return {each.value: each for each in signal.Signals}.get(-failure.exit_code, -failure.exit_code)


def describe_activity(dataset: Any, failure: Failure) -> str:
    if failure.cursor < 0:
        return PHASES[failure.cursor]
    return "while reading" if failure.index is None else f"on {describe_sample(dataset, failure.index)}"


def restart_notice(dataset: Any, failure: Failure) -> str:
    verb = "was stuck" if failure.kind == "hang" else "died"
    return (
        f"Worker {failure.worker} (pid {failure.pid}) {verb} {describe_activity(dataset, failure)}: "
        f"{describe_cause(failure)}.{_memory_facts(failure)} A new worker redoes its work."
    )


def to_error(
    dataset: Any, failure: Failure, indices: Any, report: str | None, advice: str = ""
) -> BaseException:
    """The exception to raise. `indices` are the batch's, or None for an iterable dataset."""
    lines = [advice] if advice else []
    if report is not None:
        lines.append(f"Rerun it alone:  batchwell replay {report}")
    if failure.cursor >= 0 and indices is not None and not advice:
        lines.append('Train past it:   DataLoader(..., on_error="skip")')
    if failure.kind == "exception":
        return _annotated(dataset, failure, indices, report, lines)
    stack = readable_stack(failure.stack)
    if (
        failure.kind == "hang"
        and failure.after_restart
        and waits_for_lock(failure.stack)
        and advice != HELD_LOCK
    ):
        lines.insert(0, HELD_LOCK)
    message = "\n".join(filter(None, [_headline(dataset, failure, indices), stack, *lines]))
    if failure.kind == "hang":
        return WorkerHung(message, failure.index, stack, report)
    return WorkerCrashed(message, failure.index, signal_of(failure), stack, report)


def unguarded_main_advice(failure: Failure, origin: str) -> str:
    if failure.exit_code != UNGUARDED_MAIN or failure.cursor != STARTING:
        return ""
    return (
        "A spawned worker imports the main script, and there it ran into the loop over the loader:\n"
        f"{origin}{_ADD_GUARD}"
    )


def dead_fork_server(origin: str) -> str:
    return (
        "multiprocessing's fork server ended before it could start a worker. It imports the main script "
        f"first, and fails if it runs into the loop over the loader there:\n{origin}{_ADD_GUARD}"
    )


def main_script_line() -> str:
    """The top-level line of the main script that is running now, as a traceback shows it."""
    frame: Any = sys._getframe()
    while frame is not None and not (
        frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name == "<module>"
    ):
        frame = frame.f_back
    if frame is None:
        return ""
    path, line = frame.f_code.co_filename, frame.f_lineno
    return f'  File "{path}", line {line}\n    {linecache.getline(path, line).strip()}\n'


def _headline(dataset: Any, failure: Failure, indices: Any) -> str:
    times = "once" if failure.attempts == 1 else f"{failure.attempts} times"
    cause = describe_cause(failure)
    if failure.cursor >= 0 and failure.index is not None:
        verb = f"hung its worker {times}:" if failure.kind == "hang" else f"killed its worker {times} with"
        return f"{describe_sample(dataset, failure.index)} {verb} {cause}.{_memory_facts(failure)}"
    verb, link = ("hung", ":") if failure.kind == "hang" else ("died", " with")
    where = describe_activity(dataset, failure) + _of_batch(failure, indices)
    return f"worker {failure.worker} {verb} {times} {where}{link} {cause}.{_memory_facts(failure)}"


def _of_batch(failure: Failure, indices: Any) -> str:
    if indices is None or failure.cursor == STARTING:
        return ""
    shown = ", ".join(str(index)[:60] for index in list(indices)[:16])
    return f" (samples {shown}{', …' if len(indices) > 16 else ''})"


def _memory_facts(failure: Failure) -> str:
    if signal_of(failure) != getattr(signal, "SIGKILL", 9):
        return ""
    verdicts = {
        True: "the cgroup counted an OOM kill, so memory ran out",
        False: "the cgroup counted no OOM kill",
        None: "this system does not count OOM kills",
    }
    size = f"{failure.memory / 2**20:,.0f} MiB" if failure.memory else "unknown"
    return f" Its last memory size was {size}; {verdicts[failure.oom_killed]}."


def _annotated(
    dataset: Any, failure: Failure, indices: Any, report: str | None, lines: list[str]
) -> BaseException:
    error: BaseException = (
        unpack_error(failure.error) if isinstance(failure.error, PackedError) else failure.error
    )
    summary = summarize(failure.error)
    if isinstance(error, StopIteration):  # it would end the training loop as if the epoch were over
        cause, error = error, RuntimeError("the dataset raised StopIteration")
        error.__cause__ = cause
    where = describe_activity(dataset, failure) + (_of_batch(failure, indices) if failure.cursor < 0 else "")
    place = "" if failure.worker is None else f" in DataLoader worker process {failure.worker}"
    advice = [text for symptom, text in _ADVICE_BY_SYMPTOM.items() if symptom in summary]
    trace = [f"Original {failure.stack}"] if failure.worker is not None else []
    add_to_message(error, "\n".join([f"Raised {where}{place}.", *trace, *advice, *lines]))
    if report is not None and hasattr(error, "__dict__"):
        vars(error).setdefault("report", report)
    return error
