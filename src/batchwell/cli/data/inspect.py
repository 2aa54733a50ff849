"""`batchwell inspect PATH`."""

from __future__ import annotations

import argparse
import json
import shlex
from pathlib import Path
from typing import Any

from tqdm import tqdm

from batchwell import DataError
from batchwell.cli.data import image_sources
from batchwell.cli.data.kinds import add_source_options, hdf5_files
from batchwell.cli.terminal import printable

_MOST_SHOWN = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=Path, metavar="PATH", help="an HDF5 file, LMDB, image folder or image list"
    )
    add_source_options(parser)
    parser.add_argument("--json", action="store_true", help="print the facts as JSON")
    parser.add_argument(
        "--axis", type=int, help="HDF5: the axis that runs over samples (default: 0; MATLAB: -1)"
    )


def run(arguments: argparse.Namespace) -> int:
    if files := hdf5_files(arguments.path):
        from batchwell.hdf5.report import describe_file

        if arguments.path.is_dir():
            raise DataError(f"{arguments.path} is a folder of HDF5 files: inspect one, such as {files[0]}")
        facts, render = describe_file(files[0], arguments.axis), _render
    else:
        facts = image_sources.describe(arguments.path, root=arguments.root, database=arguments.database)
        render = image_sources.render
    print(json.dumps(facts, indent=1) if arguments.json else printable(render(facts)))
    return 0


def _render(facts: dict[str, Any]) -> str:
    datasets = facts["datasets"]
    table = [["dataset", "shape", "type", "chunks", "filters", "waste", "read path"]]
    table += [_cells(each) for each in datasets[:_MOST_SHOWN]]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [f"{facts['path']}: HDF5, {_in_bytes(facts['bytes'])}, datasets: {len(datasets):,}", ""]
    lines += ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    if len(datasets) > _MOST_SHOWN:
        lines.append(f"... and {len(datasets) - _MOST_SHOWN:,} more, which --json lists")
    lines += [
        "",
        f"Waste is bytes decoded for each byte returned, when one row along axis {facts['axis']} is read.",
    ]
    if needed := facts["cache_needed"]:
        sizes = f"{_in_bytes(needed)} of decoded chunks, and the cache holds {_in_bytes(facts['cache_size'])}"
        lines.append(f"Shuffled rows are fast only from the shared cache. They need {sizes}.")
        if needed > facts["cache_size"]:
            axis = f" --axis={facts['axis']}" if facts["axis"] else ""
            lines.append(
                f"Write a copy that needs none:  batchwell rechunk {shlex.quote(facts['path'])} DST{axis}"
            )
    lines += [f"Cannot be read: {problem}" for problem in facts["problems"][:_MOST_SHOWN]]
    return "\n".join([*lines, "", "Load it with:", f"  {facts['code']}"])


def _cells(dataset: dict[str, Any]) -> list[str]:
    return [
        dataset["name"],
        "x".join(map(str, dataset["shape"])) or "scalar",
        dataset["dtype"] if len(dataset["dtype"]) <= 24 else "compound",
        "x".join(map(str, dataset["chunks"] or ())) or dataset["storage"],
        "+".join(dataset["filters"]) or "none",
        f"{dataset['read_waste']:,.0f}x",
        dataset["read_path"] + (f" ({dataset['reason']})" if dataset["reason"] else ""),
    ]


def _in_bytes(size: int) -> str:
    return f"{size} B" if size < 1000 else str(tqdm.format_sizeof(size, "iB", 1024)).replace("kiB", "KiB")
