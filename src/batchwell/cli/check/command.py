"""`batchwell check`: a pre-flight test of a user's dataset or loader."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import textwrap
import warnings
from typing import Any

from torch.utils import data

import batchwell
from batchwell.cli.check import probes
from batchwell.cli.check.probes import Finding
from batchwell.cli.check.subject import subject_of
from batchwell.cli.factory import BadTarget, load_factory
from batchwell.cli.isolation import Mishap, isolated
from batchwell.workers.processes.settling import use_one_thread

_LONGEST = 86_400
_START_UP = 60.0
_READING_PROBES = (probes.generators, probes.workers, probes.spawn, probes.memory, probes.hdf5)
_LOADERS = {"batchwell": batchwell.DataLoader, "torch": data.DataLoader}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "factory", metavar="FILE.py:factory", help="a function that returns a dataset or loader"
    )
    parser.add_argument(
        "--seconds", type=_seconds, default=0.5, help="how long each test reads (default 0.5)"
    )
    parser.add_argument(
        "--timeout", type=_seconds, default=15, help="seconds after which a sample hangs (default 15)"
    )
    parser.add_argument(
        "--build-timeout", type=_seconds, default=60, help="the same for the factory (default 60)"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    try:
        result = isolated(arguments.build_timeout, _examine, arguments)
    except Mishap as mishap:
        result = [Finding("fault", "factory", f"{arguments.factory} {mishap}", "Run it by itself.")], []
    if isinstance(result, BadTarget):
        raise result
    findings, rates = result
    has_fault = any(finding.severity == "fault" for finding in findings)
    if arguments.json:
        print(
            json.dumps(
                {"ok": not has_fault, "findings": [each._asdict() for each in findings], "rates": rates},
                indent=1,
            )
        )
    else:
        _print(findings, rates)
    return int(has_fault)


def _examine(arguments: argparse.Namespace) -> Any:
    # The user's code sees the platform's default. The probes still fork, which takes no time.
    multiprocessing.set_start_method(None, force=True)
    try:
        made = load_factory(arguments.factory)
        subject = subject_of(made, arguments.factory, arguments.seconds, arguments.timeout)
    except BadTarget as error:
        yield from (None, error)
        return
    use_one_thread()  # a forked probe would wait for ever for the threads of a pool that the factory used
    warnings.simplefilter("ignore", batchwell.BatchwellWarning)  # the first probe reports them, once
    yield  # from here on each probe has its own time limit
    patience = _START_UP + 4 * arguments.timeout + 8 * arguments.seconds

    def attempt(probe: Any) -> list[Finding]:
        try:
            return list(isolated(patience, probe, subject))
        except Mishap as mishap:
            message = f"During the {probe.__name__} test, the dataset {mishap}"
            return [Finding("fault", probe.__name__, message, "Read it in a plain loop to see where.")]

    findings = attempt(probes.samples)
    can_read = not any(each.severity == "fault" and each.check != "nan" for each in findings)
    for probe in (probes.locks, *(_READING_PROBES if can_read else ())):
        findings += attempt(probe)
    rates: list[dict[str, Any]] = []
    for count in probes.worker_counts() if can_read else ():
        rates.append({"workers": count})
        for name, loader_class in _LOADERS.items():
            try:
                rates[-1][name] = isolated(patience, probes.rate, subject, loader_class, count)
            except Mishap as mishap:
                rates[-1][name] = None
                rates[-1][f"{name}_error"] = str(mishap).splitlines()[0]
    yield findings, rates


def _seconds(text: str) -> float:
    if not 0 < float(text) <= _LONGEST:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most {_LONGEST:,}")
    return float(text)


def _print(findings: list[Finding], rates: list[dict[str, Any]]) -> None:
    for finding in findings:
        print(
            textwrap.fill(
                f"{finding.severity.upper()} ({finding.check}): {finding.message}",
                110,
                subsequent_indent="  ",
                break_long_words=False,
                break_on_hyphens=False,
            )
        )
        print(f"  Fix: {finding.fix}\n")
    if rates:
        print(f"{'workers':>7} {'batchwell':>12} {'torch':>12}  batches/s")
    for row in rates:
        cells = ("fails" if row[name] is None else f"{row[name]:,.1f}" for name in _LOADERS)
        errors = "".join(f"  {name} {row[f'{name}_error']}" for name in _LOADERS if row[name] is None)
        print(f"{row['workers']:>7} " + " ".join(f"{cell:>12}" for cell in cells) + errors)
    faults = sum(finding.severity == "fault" for finding in findings)
    print(f"Faults: {faults}. Advice: {len(findings) - faults}." if findings else "No findings.")
