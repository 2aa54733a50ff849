"""`batchwell check`: a pre-flight test of a user's dataset, loader or other source of batches."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils import data

import batchwell
from batchwell.cli.check import iterables, probes
from batchwell.cli.check.probes import Finding
from batchwell.cli.check.subject import Subject, subject_of
from batchwell.cli.check.threads import threads
from batchwell.cli.factory import BadTarget, load_factory
from batchwell.cli.isolation import Mishap, Stage, isolated
from batchwell.workers.processes.settling import use_one_thread

_LONGEST = 86_400
_START_UP = 60.0
_READING_PROBES = (probes.generators, probes.workers, probes.spawn, probes.memory, probes.hdf5, threads)
_LOADERS = {"batchwell": batchwell.DataLoader, "torch": data.DataLoader}

Rates = dict[str, Any]
"""`workers`, and batches per second by the loader's name. One that fails has None, and `<name>_error`."""


class _Outcome(NamedTuple):
    """All that the command prints."""

    findings: list[Finding]
    rates: list[Rates]
    own_rate: float | None = None
    """Batches per second of an iterable that is no DataLoader."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    parser.add_argument(
        "factory",
        metavar="FILE.py:factory",
        help="a function that returns a dataset or an iterable of batches",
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
    """Print the findings. The status is 1 if any of them is a fault."""
    try:
        outcome = isolated(arguments.build_timeout, _examine, arguments)
    except Mishap as mishap:
        outcome = _Outcome([_finding_of(mishap, arguments.factory)], [])
    if isinstance(outcome, BadTarget):
        raise outcome
    has_fault = any(finding.severity == "fault" for finding in outcome.findings)
    if arguments.json:
        findings = [finding._asdict() for finding in outcome.findings]
        result = {
            "ok": not has_fault,
            "findings": findings,
            "rates": outcome.rates,
            "own_rate": outcome.own_rate,
        }
        print(json.dumps(result, indent=1))
    else:
        _print(outcome)
    return int(has_fault)


def _finding_of(mishap: Mishap, factory: str) -> Finding:
    if mishap.stage is not None and mishap.stage.name == iterables.READING:
        message = f"While its batches were read, what {factory} gave {mishap}"
        return Finding("fault", "batches", message, "Check the dataset behind it, to have the sample named.")
    return Finding("fault", "factory", f"{factory} {mishap}", "Run it by itself.")


def _examine(arguments: argparse.Namespace) -> Iterator[_Outcome | BadTarget | Stage]:
    """For `isolated`: yields a stage when the factory has run, and at last the result."""
    # The user's code sees the platform's default. The probes still fork, which takes no time.
    multiprocessing.set_start_method(None, force=True)
    try:
        made = load_factory(arguments.factory)
        if iterables.gives_batches(made):
            yield from _examine_batches(made, arguments)
            return
        subject = subject_of(made, arguments.factory, arguments.seconds, arguments.timeout)
    except BadTarget as error:
        yield error
        return
    use_one_thread()  # a forked probe would wait for ever for the threads of a pool that the factory used
    warnings.simplefilter("ignore", batchwell.BatchwellWarning)  # the first probe reports them, once
    yield Stage("probes", None)  # each has its own time limit
    patience = _START_UP + 4 * arguments.timeout + 8 * arguments.seconds
    yield _run_probes(subject, patience)


def _examine_batches(batches: Iterable[Any], arguments: argparse.Namespace) -> Iterator[_Outcome | Stage]:
    """Not in a fork, which would lack the threads that a foreign loader may have started already."""
    survey = iterables.Survey(batches, arguments.seconds)
    yield Stage(iterables.READING, arguments.build_timeout)  # many loaders start up at their first batch
    survey.begin()
    yield Stage(iterables.READING, arguments.seconds + arguments.timeout)
    survey.go_on()
    yield _Outcome(survey.findings, [], survey.rate)


def _run_probes(subject: Subject, patience: float) -> _Outcome:
    findings = _findings_of(probes.samples, subject, patience)
    is_unreadable = any(each.severity == "fault" and each.check != "nan" for each in findings)
    findings += _findings_of(probes.locks, subject, patience)
    if is_unreadable:
        return _Outcome(findings, [])
    for probe in _READING_PROBES:
        findings += _findings_of(probe, subject, patience)
    return _Outcome(findings, [_rates(subject, count, patience) for count in probes.worker_counts()])


def _findings_of(
    probe: Callable[[Subject], list[Finding]], subject: Subject, patience: float
) -> list[Finding]:
    try:
        return list(isolated(patience, probe, subject))
    except Mishap as mishap:
        message = f"During the {probe.__name__} test, the dataset {mishap}"
        return [Finding("fault", probe.__name__, message, "Read it in a plain loop to see where.")]


def _rates(subject: Subject, workers: int, patience: float) -> Rates:
    rates: Rates = {"workers": workers}
    for name, loader_class in _LOADERS.items():
        try:
            rates[name] = isolated(patience, probes.rate, subject, loader_class, workers)
        except Mishap as mishap:
            rates[name] = None
            rates[f"{name}_error"] = str(mishap).splitlines()[0]
    return rates


def _seconds(text: str) -> float:
    if not 0 < float(text) <= _LONGEST:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most {_LONGEST:,}")
    return float(text)


def _print(outcome: _Outcome) -> None:
    wrapper = textwrap.TextWrapper(
        110, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    for finding in outcome.findings:
        print(wrapper.fill(f"{finding.severity.upper()} ({finding.check}): {finding.message}"))
        print(f"  Fix: {finding.fix}\n")
    if outcome.own_rate is not None:
        print(f"{outcome.own_rate:,.1f} batches/s")
    if outcome.rates:
        print(f"{'workers':>7} {'batchwell':>12} {'torch':>12}  batches/s")
    for rates in outcome.rates:
        print(_table_row(rates))
    if outcome.findings:
        faults = sum(finding.severity == "fault" for finding in outcome.findings)
        print(f"Faults: {faults}. Advice: {len(outcome.findings) - faults}.")
    else:
        print("No findings.")


def _table_row(rates: Rates) -> str:
    cells, errors = f"{rates['workers']:>7}", ""
    for name in _LOADERS:
        if rates[name] is None:
            cells += f" {'fails':>12}"
            errors += f"  {name} {rates[f'{name}_error']}"
        else:
            cells += f" {rates[name]:>12,.1f}"
    return cells + errors
