"""`batchwell inspect PATH`."""

from __future__ import annotations

import argparse
import json

from batchwell import DataError
from batchwell.cli.data import source_facts
from batchwell.cli.data.kinds import Kind, add_source_options, chosen_data, hdf5_files
from batchwell.cli.data.places import place
from batchwell.cli.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    parser.add_argument(
        "path", type=place, metavar="PATH", help="an HDF5 file, LMDB, image folder or image list; or a URL"
    )
    add_source_options(parser)
    parser.add_argument("--json", action="store_true", help="print the facts as JSON")
    parser.add_argument(
        "--axis", type=int, help="HDF5: the axis that runs over samples (default: 0; MATLAB: -1)"
    )


def run(arguments: argparse.Namespace) -> int:
    """Print what the data holds, and the code that loads it."""
    data = chosen_data(arguments)
    if data.kind is Kind.HDF5:
        from batchwell.cli.data import hdf5_facts  # loads h5py

        if data.path.is_dir():
            first = hdf5_files(data.path)[0]
            raise DataError(f"{data.path} is a folder of HDF5 files: inspect one, such as {first}")
        facts, render = hdf5_facts.describe(str(data.path), arguments.axis), hdf5_facts.render
    else:
        facts, render = source_facts.describe(data), source_facts.render
    if arguments.json:
        print(json.dumps(facts, indent=1))
    else:
        print(printable(render(facts)))
    return 0
