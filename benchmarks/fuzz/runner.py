"""Runs the cases of one target in a child process, which a crash or a cap may end."""

import collections
import os
import random
import resource
import signal
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import psutil

from batchwell import DataError

MOST_CPU_SECONDS = 5
MOST_SECONDS = 120  # for a case that waits, and so takes no CPU time
MOST_BYTES = 2 << 30  # of address space, above that of the imports


class Refused(Exception):
    """A case raises it for a clear refusal of input that is no file, and so gives no DataError."""


def fuzz(target, numbers):
    """Whether all cases passed. `target(folder)` writes its files, and gives a function that tries a case."""
    with tempfile.TemporaryDirectory() as name:
        if (pid := os.fork()) == 0:
            try:
                os._exit(_run_cases(target, Path(name), numbers))
            finally:
                traceback.print_exc()
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code < 0:
            print(f"{target.__name__}: case {Path(name, 'case').read_text()}: {signal.Signals(-code).name}")
    return code == 0


def _run_cases(target, folder, numbers):
    warnings.simplefilter("ignore")
    os.environ["BATCHWELL_CACHE"] = str(folder / "cache")
    case = target(folder)
    most = psutil.Process().memory_info().vms + MOST_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    refusals, failures = collections.Counter(), collections.Counter()
    for number in numbers:
        (folder / "case").write_text(str(number))
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)  # either signal ends the process
        signal.alarm(MOST_SECONDS)
        try:
            case(random.Random(number))
        except Exception as error:
            place = _place_of(error)
            if _is_clear(error, folder):
                refusals[place] += 1
                continue
            if place not in failures:
                print(f"{target.__name__}: case {number}:\n{traceback.format_exc(-3)}", flush=True)
            failures[place] += 1
    print(
        f"{target.__name__}: of {len(numbers):,} cases, {failures.total():,} failed and {refusals.total():,} "
        f"were refused, at {len(refusals)} places in the code ({time.process_time():.0f} s of CPU)",
        flush=True,
    )
    return int(bool(failures))


def _is_clear(error, folder):
    return isinstance(error, Refused) or (isinstance(error, DataError) and str(folder) in str(error))


def _place_of(error):
    """The last lines that were run before the first of a chain of errors."""
    while error.__context__ is not None:
        error = error.__context__
    return tuple((frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__))[
        -2:
    ]
