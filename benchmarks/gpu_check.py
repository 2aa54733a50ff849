"""`make gpu-check`: every test and benchmark row that needs a GPU, as one table. It installs nothing."""

import argparse
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch

from benchmarks.__main__ import prepared_folder
from benchmarks.harness import all_workloads, in_fresh_process, measure_row
from benchmarks.workloads import gpu

ROOT = Path(__file__).resolve().parents[1]
LEAST_RATES = {"images-gpu": 13_000, "images-ra-gpu": 12_000}


class Line(NamedTuple):
    what: str
    measured: str
    target: str = ""
    verdict: str = ""


class OutOfTime(Exception):
    pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(all_parts())}")
    parser.add_argument("--seconds", type=int, default=460, help="parts that do not fit are left out")
    parser.add_argument("--rehearse", action="store_true", help="on stand-ins, to try this program itself")
    arguments = parser.parse_args()
    if arguments.rehearse:
        os.environ[gpu.REHEARSAL] = "1"
    if reason := gpu.missing_gpu():
        sys.exit(f"gpu-check: {reason}. ARGS=--rehearse runs it on stand-ins.")
    deadline, lines = time.monotonic() + arguments.seconds, []
    for name in arguments.parts or all_parts():
        print(f"{name} ...", file=sys.stderr, flush=True)
        lines += run_until(deadline, name, all_parts()[name])
    print(f"\n{in_fresh_process(describe_machine)}\n")
    for cells in (Line._fields, ["---"] * 4, *lines):
        print(f"| {' | '.join(cells)} |")
    sys.exit(any(line.verdict == "FAILED" for line in lines))


def all_parts():
    """The most important come first."""
    rows = {row.name: partial(row_lines, row.name) for row in gpu.WORKLOADS}
    return {"tests": test_lines, "next": next_lines, **rows}


def run_until(deadline, name, part):
    """A part that fails is reported, and does not cost the others their time on the GPU."""

    def give_up(*_):
        raise OutOfTime

    signal.signal(signal.SIGALRM, give_up)
    try:
        signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 0.001))
        return part()
    except OutOfTime:
        return [Line(name, "out of time; name this part in ARGS", verdict="not run")]
    except (RuntimeError, SystemExit) as error:
        print(error, file=sys.stderr)
        return [Line(name, "see its error above", verdict="FAILED")]
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def test_lines():
    # Only these files are collected, so that the libraries which other tests import need not be installed.
    uses_gpu = re.compile(r"needs_cuda|mark\.gpu|def test_\w+\([^)]*\bgpu\b")
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if uses_gpu.search(path.read_text())]
    in_parallel = ["--numprocesses=auto", "--maxprocesses=6"] if find_spec("xdist") else []
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = ["pytest", "-q", "-rs", "-m", "gpu", "--timeout=100", f"--junitxml={report}", *in_parallel]
        done = subprocess.run([sys.executable, "-m", *command, *files], cwd=ROOT, stdout=sys.stderr)
        if not report.exists():
            raise RuntimeError("pytest did not start")
        counts = ElementTree.parse(report).find("testsuite").attrib
    failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    measured = f"{int(counts['tests']) - failed - skipped} passed, {failed} failed, {skipped} skipped"
    return [Line("tests", measured, "none fails", "FAILED" if done.returncode else "met")]


def row_lines(name):
    row = all_workloads()[name]
    if reason := row.missing():
        return [Line(name, reason, verdict="not run")]
    peer = {"resnet-gpu": "resident/", "big-gpu": "torch/"}.get(name, "dali/")
    result = measure_row(row, prepared_folder(row), rounds=2, only=["batchwell/", peer])
    lines = []
    for contender, figures in result["contenders"].items():
        rate, cores = figures["rate"], figures["rate"] * figures["cpu_us"] / 1e6
        line = Line(f"{name}, {contender}", f"{rate:,.0f}/s, {cores:.1f} cores busy")
        if contender.startswith("batchwell/") and name in LEAST_RATES:
            line = line._replace(
                target=f"{LEAST_RATES[name]:,}/s", verdict=verdict(rate >= LEAST_RATES[name])
            )
        lines.append(line)
    if "ratio" not in result:
        return [*lines, Line(f"{name}, ratio", "DALI is not at hand", verdict="not run")]
    is_met = result["ratio"] >= row.target
    return [*lines, Line(f"{name}, ratio", f"{result['ratio']:.2f}x", f"{row.target}x", verdict(is_met))]


def next_lines():
    if reason := gpu.missing_gpu_or_photos():
        return [Line("next", reason, verdict="not run")]
    milliseconds, pictures, mebibytes = in_fresh_process(measure_next)
    return [
        Line("next(), batch ready", f"{milliseconds:.2f} ms", "1 ms", verdict(milliseconds < 1)),
        Line("pictures: gpu, mixed, cpu", ", ".join(map(str, pictures))),
        Line("GPU memory taken, batches included", f"{mebibytes:,.0f} MiB"),
    ]


def measure_next():
    free = free_gpu_mebibytes()
    with tempfile.TemporaryDirectory() as folder, gpu.training_loader(Path(folder), True) as loader:
        batches, waits = iter(loader), []
        for _ in range(4 if gpu.is_rehearsal() else 40):
            time.sleep(0.1)
            start = time.perf_counter()
            next(batches)
            waits.append(time.perf_counter() - start)
        return 1e3 * statistics.median(waits), loader.stats().pictures, free - free_gpu_mebibytes()


def free_gpu_mebibytes():
    return 0 if gpu.is_rehearsal() else torch.cuda.mem_get_info()[0] / 2**20


def describe_machine():
    name = "A rehearsal, whose figures mean nothing" if gpu.is_rehearsal() else torch.cuda.get_device_name()
    return f"{name}; {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"


def verdict(is_met):
    return "met" if is_met else "missed"


if __name__ == "__main__":
    main()
