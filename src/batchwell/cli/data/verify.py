"""`batchwell verify PATH`."""

from __future__ import annotations

import argparse
import json
import warnings
from pathlib import Path
from typing import Any

from tqdm import tqdm

import batchwell
from batchwell.cli.data import image_sources
from batchwell.cli.data.kinds import add_source_options, hdf5_files
from batchwell.cli.terminal import printable
from batchwell.lmdb.data_file import is_damage
from batchwell.memory.limits import usable_cores

_MOST_SHOWN = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=Path,
        metavar="PATH",
        help="an HDF5 file or a folder of them, an LMDB, image folder or image list",
    )
    add_source_options(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--workers", type=_positive, default=usable_cores(), help="default: one for each core"
    )
    parser.add_argument(
        "--timeout", type=_positive, default=300, help="seconds after which a read counts as hung"
    )


def run(arguments: argparse.Namespace) -> int:
    if files := hdf5_files(arguments.path):
        from batchwell.hdf5.scan import Scan

        scan = Scan(files)
        found, failed = _read_all(scan, arguments, "piece")
        damage = [*scan.damage, *(each for piece in found for each in piece), *failed]
        checked, unit = scan.datasets, "datasets"
    else:
        damage, checked = _verify_samples(arguments)
        unit = "samples"

    if arguments.json:
        damaged = [{"name": name, "error": error} for name, error in damage]
        result = {"path": str(arguments.path), "ok": not damage, "checked": checked, "unit": unit}
        print(json.dumps({**result, "damaged": damaged}, indent=1))
    else:
        # A missing filter, for one, gives the same error for every chunk.
        lines = list(
            dict.fromkeys(error if files or name in error else f"{name}: {error}" for name, error in damage)
        )
        for line in lines[:_MOST_SHOWN]:
            print(printable(line))
        if len(lines) > _MOST_SHOWN:
            print(f"... and {len(lines) - _MOST_SHOWN:,} more, which --json lists")
        verdict = f"damaged in {len(damage):,} place{'s' * (len(damage) > 1)}" if damage else "no damage"
        print(printable(f"{arguments.path}: {verdict}; {unit} read: {checked:,}"))
    return 1 if damage else 0


def _verify_samples(arguments: argparse.Namespace) -> tuple[list[tuple[str, str]], int]:
    try:
        source = image_sources.open_for_verify(
            arguments.path, root=arguments.root, database=arguments.database
        )
    except batchwell.DataError as error:
        if not is_damage(error):
            raise
        return [(str(arguments.path), str(error))], 0
    return _read_all(source, arguments, "sample")[1], len(source)


def _read_all(
    source: Any, arguments: argparse.Namespace, unit: str
) -> tuple[list[Any], list[tuple[str, str]]]:
    """The samples that are non-empty lists, and (name, error) for those that could not be read."""
    if not len(source):
        return [], []
    batch_size = min(max(len(source) // (16 * arguments.workers), 1), 32)
    loader = batchwell.DataLoader(
        source,
        batch_size,
        num_workers=min(arguments.workers, len(source)),  # at least one: a reader may crash
        collate_fn=_findings,
        on_error="skip",
        max_errors=len(source),
        retries=1,
        sample_timeout=arguments.timeout,
    )
    found = []
    with (
        loader,
        warnings.catch_warnings(),
        tqdm(desc="reading", total=len(source), unit=unit, delay=0.5, leave=False, disable=None) as bar,
    ):
        warnings.simplefilter("ignore", batchwell.BatchwellWarning)  # every failure is listed below
        for batch in loader:
            found += batch["findings"]
            bar.update(batch_size)
        errors = sorted(loader.stats().errors, key=lambda error: error.index)
    return found, [(error.name or f"sample {error.index}", error.message) for error in errors]


def _findings(samples: list[Any]) -> dict[str, list[Any]]:
    return {"findings": [sample for sample in samples if isinstance(sample, list) and sample]}


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
