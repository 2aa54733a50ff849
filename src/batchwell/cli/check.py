"""`batchwell check`: a pre-flight test of a user's dataset or loader."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import textwrap
from typing import Any

from torch.utils import data

import batchwell
from batchwell.cli import probes
from batchwell.cli.factory import load_factory
from batchwell.cli.isolation import Mishap, isolated
from batchwell.cli.probes import Finding, Subject

_BATCH_SIZE = 8  # for a bare dataset
_START_UP = 60.0
_READING_PROBES = (probes.generators, probes.workers, probes.spawn, probes.memory, probes.hdf5)
_LOADERS = {"batchwell": batchwell.DataLoader, "torch": data.DataLoader}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "factory", metavar="FILE.py:factory", help="a function that returns a dataset or loader"
    )
    parser.add_argument("--seconds", type=float, default=0.5, help="how long each test reads (default 0.5)")
    parser.add_argument(
        "--timeout", type=float, default=15, help="seconds after which a sample hangs (default 15)"
    )
    parser.add_argument(
        "--build-timeout", type=float, default=60, help="the same for the factory (default 60)"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    try:
        findings, rates = isolated(arguments.build_timeout, _examine, arguments)
    except Mishap as mishap:
        if str(mishap).startswith("raised batchwell.DataError: " + arguments.factory.rpartition(":")[0]):
            raise batchwell.DataError(str(mishap).partition(": ")[2]) from None
        findings, rates = (
            [Finding("fault", "factory", f"{arguments.factory} {mishap}", "Run it by itself.")],
            [],
        )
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
    subject = _subject(load_factory(arguments.factory), arguments)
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


def _subject(made: Any, arguments: argparse.Namespace) -> Subject:
    method = multiprocessing.get_start_method()
    if isinstance(made, data.DataLoader):
        dataset = made.dataset
        method = made.multiprocessing_context.get_start_method() if made.multiprocessing_context else method
        settings: dict[str, Any] = {"collate_fn": made.collate_fn, "worker_init_fn": made.worker_init_fn}
        if isinstance(dataset, data.IterableDataset):
            settings.update(batch_size=made.batch_size, drop_last=made.drop_last)
        elif made.batch_sampler is None:
            settings.update(batch_size=None, sampler=made.sampler)
        else:
            settings.update(batch_sampler=made.batch_sampler)
    elif hasattr(made, "__getitem__"):
        dataset, settings = made, {"batch_size": _BATCH_SIZE, "worker_init_fn": None}
        settings.update({} if isinstance(made, data.IterableDataset) or not len(made) else {"shuffle": True})
    else:
        raise batchwell.DataError(
            f"{arguments.factory} gave a {type(made).__name__}, not a dataset or a loader"
        )
    return Subject(dataset, settings, method, arguments.seconds, arguments.timeout)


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
