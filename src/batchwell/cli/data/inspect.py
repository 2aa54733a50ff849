"""`batchwell inspect PATH`."""

from __future__ import annotations

import argparse
import json

from batchwell.cli.data import array_facts, field_facts, source_facts
from batchwell.cli.data.file_splits import training_split
from batchwell.cli.data.kinds import Kind, add_source_options, chosen_data
from batchwell.cli.terminal import printable
from batchwell.storage.url import as_url

_DESCRIBED_BY = {
    Kind.TAR: field_facts,
    Kind.PARQUET: field_facts,
    Kind.NPY: array_facts,
    Kind.TOKENS: array_facts,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    add_source_options(parser)
    parser.add_argument("--json", action="store_true", help="print the facts as JSON")
    parser.add_argument(
        "--axis", type=int, help="HDF5: the axis that runs over samples (default: 0; MATLAB: -1)"
    )


def run(arguments: argparse.Namespace) -> int:
    """Print what the data holds, and the code that loads it."""
    data = chosen_data(arguments)
    data, notes = training_split(data)
    if data.kind is Kind.HDF5:
        from batchwell.cli.data import hdf5_facts  # loads h5py

        facts, render = hdf5_facts.describe(data, arguments.axis), hdf5_facts.render
    else:
        module = _DESCRIBED_BY.get(data.kind, source_facts)
        facts, render = module.describe(data), module.render
    facts["notes"] += notes
    if any(url.may_hold_secret for url in map(as_url, arguments.paths) if url):
        facts["notes"].append("The URL's password and query are not shown. Put them back into the code.")
    if arguments.json:
        print(json.dumps(facts, indent=1))
    else:
        print(printable(render(facts)))
    return 0
