"""`batchwell verify PATH`."""

from __future__ import annotations

import argparse
import json
import warnings
from typing import NamedTuple

from tqdm import tqdm

import batchwell
from batchwell.base.source import Source
from batchwell.cli.data.file_scans import Damage, ReadAndDrop, scan_of
from batchwell.cli.data.kinds import Data, Kind, add_source_options, chosen_data, holds_images
from batchwell.cli.terminal import printable
from batchwell.lmdb import Records
from batchwell.lmdb.data_file import is_damage
from batchwell.memory.limits import usable_cores

_MOST_SHOWN = 200


class _Verdict(NamedTuple):
    """What was found in how many datasets or samples."""

    damage: list[Damage]
    checked: int
    unit: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    add_source_options(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--workers", type=_positive, default=usable_cores(), help="default: one for each core"
    )
    parser.add_argument(
        "--timeout", type=_positive, default=300, help="seconds after which a read counts as hung"
    )


def run(arguments: argparse.Namespace) -> int:
    """Read everything, and list the damage. The status is 1 if there is any."""
    data = chosen_data(arguments)
    if data.kind is Kind.HDF5:
        verdict = _verify_hdf5(data, arguments)
    elif data.kind in (Kind.LMDB, Kind.FOLDER, Kind.LIST):
        verdict = _verify_samples(data, arguments)
    else:
        verdict = _verify_files(data, arguments)
    if arguments.json:
        result = {
            "path": str(data.path),
            "ok": not verdict.damage,
            "checked": verdict.checked,
            "unit": verdict.unit,
            "damaged": [{"name": name, "error": error} for name, error in verdict.damage],
        }
        print(json.dumps(result, indent=1))
    else:
        print(printable(_render(data, verdict)))
    return int(bool(verdict.damage))


def _render(data: Data, verdict: _Verdict) -> str:
    lines, files = [], tuple(data.files)
    for name, error in verdict.damage:
        names_itself = data.kind is Kind.HDF5 or name in error or error.startswith(files)
        lines.append(error if names_itself else f"{name}: {error}")
    lines = list(dict.fromkeys(lines))  # a missing filter, for one, gives the same error for every chunk
    if len(lines) > _MOST_SHOWN:
        lines[_MOST_SHOWN:] = [f"... and {len(lines) - _MOST_SHOWN:,} more, which --json lists"]
    places = len(verdict.damage)
    summary = {0: "no damage", 1: "damaged in 1 place"}.get(places, f"damaged in {places:,} places")
    return "\n".join([*lines, f"{data.name}: {summary}; {verdict.unit} read: {verdict.checked:,}"])


def _verify_hdf5(data: Data, arguments: argparse.Namespace) -> _Verdict:
    from batchwell.hdf5.tools.scan import Scan  # loads h5py

    scan = Scan(data.files)
    return _Verdict(scan.damage + _damage_in(scan, arguments, "piece"), scan.datasets, "datasets")


def _verify_samples(data: Data, arguments: argparse.Namespace) -> _Verdict:
    try:
        source = data.open()
        if isinstance(source, Records) and holds_images(source):
            source.decode = batchwell.images.decode
    except batchwell.DataError as error:
        if not is_damage(error):
            raise
        return _Verdict([(str(data.path), str(error))], 0, "samples")
    return _Verdict(_damage_in(ReadAndDrop(source), arguments, "sample"), len(source), "samples")


def _verify_files(data: Data, arguments: argparse.Namespace) -> _Verdict:
    damage, pieces, checked, unit, sizes = scan_of(data)
    if pieces is not None:
        damage += _damage_in(pieces, arguments, "piece")
    unread = sum(sizes.get(name, 0) for name, _ in damage)
    return _Verdict(damage, checked - unread, unit)


def _damage_in(source: Source, arguments: argparse.Namespace, unit: str) -> list[Damage]:
    """Each sample of `source` is a list of damage. Those that raise, crash or hang follow at the end."""
    if not len(source):
        return []
    batch_size = min(max(len(source) // (16 * arguments.workers), 1), 32)
    loader: batchwell.DataLoader[list[Damage]] = batchwell.DataLoader(
        source,
        batch_size,
        num_workers=min(arguments.workers, len(source)),  # at least one: a reader may crash
        collate_fn=_joined,
        on_error="skip",
        max_errors=len(source),
        retries=1,
        sample_timeout=arguments.timeout,
    )
    found: list[Damage] = []
    with (
        loader,
        warnings.catch_warnings(),
        tqdm(desc="reading", total=len(source), unit=unit, delay=0.5, leave=False, disable=None) as bar,
    ):
        warnings.simplefilter("ignore", batchwell.BatchwellWarning)  # every failure is listed below
        for batch in loader:
            found += batch["damage"]
            bar.update(batch_size)
        errors = sorted(loader.stats().errors, key=lambda error: error.index)
    return found + [(error.name or f"sample {error.index}", error.message) for error in errors]


def _joined(samples: list[list[Damage]]) -> dict[str, list[Damage]]:
    return {"damage": [damage for sample in samples for damage in sample]}


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
