"""What the user reads about a failure: what happened, to what, and what to do next."""

from __future__ import annotations

import inspect
import linecache
import signal
import traceback
from typing import Any

from batchwell.base.errors import WorkerCrashed, WorkerHung
from batchwell.base.wrappers import sample_name
from batchwell.workers.failures.exceptions import PackedError, add_to_message, summarize, unpack_error
from batchwell.workers.failures.stacks import readable_stack
from batchwell.workers.processes.launchers import UNGUARDED_MAIN
from batchwell.workers.processes.status import KILL_SIGNAL
from batchwell.workers.task import PHASES, STARTING, Failure

_REPLACE_LOCK = "remove the lock, or use one that the system releases, such as fcntl.flock."
HELD_LOCK = (
    "It waits for a multiprocessing lock that a worker held when it died, and that lock stays held for ever: "
    + _REPLACE_LOCK
)
MAYBE_HELD_LOCK = (
    "One possible cause: a worker died earlier in this run. If it held a lock that this code waits for, that "
    "lock stays held for ever: " + _REPLACE_LOCK
)
_ADD_GUARD = 'Put that code under `if __name__ == "__main__":`.'
_OOM_VERDICTS = {
    True: "the cgroup counted an OOM kill, so memory ran out",
    False: "the cgroup counted no OOM kill",
    None: "this system does not count OOM kills",
}
_LONGEST_INDEX = 200
_MOST_LISTED, _LONGEST_LISTED = 16, 60


def to_error(
    dataset: Any, failure: Failure, indices: Any, report: str | None, next_steps: list[str]
) -> BaseException:
    """The exception to raise. `indices` are the batch's, or None for an iterable dataset."""
    if failure.kind == "exception":
        return _annotated(dataset, failure, indices, report, next_steps)
    stack = readable_stack(failure.stack)
    parts = [_headline(dataset, failure, indices), stack, *next_steps]
    message = "\n".join(part for part in parts if part)
    if failure.kind == "hang":
        return WorkerHung(message, failure.index, stack, report)
    return WorkerCrashed(message, failure.index, signal_of(failure), stack, report)


def restart_notice(dataset: Any, failure: Failure) -> str:
    """The warning for a death or hang that the loader recovers from."""
    verb = "was stuck" if failure.kind == "hang" else "died"
    return (
        f"Worker {failure.worker} (pid {failure.pid}) {verb} {describe_activity(dataset, failure)}: "
        f"{describe_cause(failure)}.{_memory_facts(failure)} A new worker redoes its work."
    )


def describe_sample(dataset: Any, index: Any) -> str:
    """Such as "sample 7 (cat/7.jpg)"."""
    shown = repr(index) if isinstance(index, str) else str(index)
    if len(shown) >= _LONGEST_INDEX:
        shown = shown[:_LONGEST_INDEX] + "…"
    if name := sample_name(dataset, index):
        return f"sample {shown} ({name})"
    return f"sample {shown}"


def describe_activity(dataset: Any, failure: Failure) -> str:
    """Such as "on sample 7" or "in collate_fn"."""
    if failure.cursor < 0:
        return PHASES[failure.cursor]
    if failure.index is None:
        return "while reading"
    return f"on {describe_sample(dataset, failure.index)}"


def describe_cause(failure: Failure) -> str:
    """In one line, without the sample."""
    if failure.kind == "exception":
        return summarize(failure.error)
    if failure.kind == "hang":
        return f"no progress for {failure.seconds:.1f} s"
    if (number := signal_of(failure)) is not None:
        return getattr(number, "name", f"signal {number}")
    if failure.exit_code is None:
        return "an unknown exit status"
    return f"exit code {failure.exit_code}"


def signal_of(failure: Failure) -> int | None:
    """The signal that ended the worker, if one did."""
    if failure.exit_code is None or failure.exit_code >= 0:
        return None
    try:
        return signal.Signals(-failure.exit_code)
    except ValueError:  # most real-time signals have no name
        return -failure.exit_code


def unguarded_main_advice(failure: Failure, origin: str) -> str:
    """Empty unless that is why the worker ended. `origin` is what `main_script_line` gave."""
    if failure.exit_code != UNGUARDED_MAIN or failure.cursor != STARTING:
        return ""
    return (
        "A spawned worker imports the main script, and there it ran into the loop over the loader:\n"
        f"{origin}{_ADD_GUARD}"
    )


def dead_fork_server(origin: str) -> str:
    """The same advice, where it is the fork server that ended and the line is not guarded yet."""
    what = "multiprocessing's fork server ended before it could start a worker."
    if not origin:
        return f"{what} If it failed, it has printed its own error."
    return (
        f"{what} It imports the main script first, and fails if it runs into the loop over the loader "
        f"there:\n{origin}{_ADD_GUARD}"
    )


def main_script_line() -> str:
    """The top-level line of the main script that is running now, as a traceback shows it.

    Empty if it stands under a guard already.
    """
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name == "<module>":
            path = frame.f_code.co_filename
            if _is_under_guard(path, line):
                break
            return f'  File "{path}", line {line}\n    {linecache.getline(path, line).strip()}\n'
    return ""


def _is_under_guard(path: str, line: int) -> bool:
    """Whether the top-level statement that holds this line tests `__name__`."""
    for text in reversed(linecache.getlines(path)[:line]):
        if text[:1].isalpha():
            return text.startswith("if") and "__name__" in text
    return False


def _headline(dataset: Any, failure: Failure, indices: Any) -> str:
    """The first line for a death or a hang."""
    times = "once" if failure.attempts == 1 else f"{failure.attempts} times"
    cause = f"{describe_cause(failure)}.{_memory_facts(failure)}"
    if failure.cursor >= 0 and failure.index is not None:
        sample = describe_sample(dataset, failure.index)
        if failure.kind == "hang":
            return f"{sample} hung its worker {times}: {cause}"
        return f"{sample} killed its worker {times} with {cause}"
    where = describe_activity(dataset, failure) + _of_batch(failure, indices)
    if failure.kind == "hang":
        return f"worker {failure.worker} hung {times} {where}: {cause}"
    return f"worker {failure.worker} died {times} {where} with {cause}"


def _of_batch(failure: Failure, indices: Any) -> str:
    if indices is None or failure.cursor == STARTING:
        return ""
    shown = [str(index)[:_LONGEST_LISTED] for index in list(indices)[:_MOST_LISTED]]
    if len(indices) > _MOST_LISTED:
        shown.append("…")
    return f" (samples {', '.join(shown)})"


def _memory_facts(failure: Failure) -> str:
    """For SIGKILL, which is how the kernel ends a process when memory runs out."""
    if signal_of(failure) != KILL_SIGNAL:
        return ""
    size = f"{failure.memory / 2**20:,.0f} MiB" if failure.memory else "unknown"
    return f" Its last memory size was {size}; {_OOM_VERDICTS[failure.oom_killed]}."


def _annotated(
    dataset: Any, failure: Failure, indices: Any, report: str | None, next_steps: list[str]
) -> BaseException:
    """The user's own exception, which now also says where it was raised and what to do."""
    where = describe_activity(dataset, failure)
    if failure.cursor < 0:
        where += _of_batch(failure, indices)
    if failure.worker is None:
        lines = [f"Raised {where}."]
    else:
        lines = [
            f"Raised {where} in DataLoader worker process {failure.worker}.",
            f"Original {failure.stack}",
        ]
    error = _raisable(failure.error)
    add_to_message(error, "\n".join(lines + next_steps))
    if report is not None and hasattr(error, "__dict__"):
        vars(error).setdefault("report", report)
    return error


def _raisable(error: BaseException | PackedError) -> BaseException:
    if isinstance(error, PackedError):
        error = unpack_error(error)
    if not isinstance(error, StopIteration):
        return error
    # It would end the training loop as if the epoch were over.
    replacement = RuntimeError("the dataset raised StopIteration")
    replacement.__cause__ = error
    return replacement
