"""A dataset for data that the command line names by its path, with no code of the user's."""

from __future__ import annotations

import argparse
from typing import Any

import batchwell
from batchwell import DataError
from batchwell.cli.data.field_choice import columns_of
from batchwell.cli.data.kinds import Kind, add_source_options, chosen_data


def stored_samples(path: str, fields: str | None) -> Any:
    """For all that `inspect` takes, if it is plain what a sample is. `fields` is its `--fields`."""
    parser = argparse.ArgumentParser()
    add_source_options(parser)
    options = [] if fields is None else [f"--fields={fields}"]
    data = chosen_data(parser.parse_args([*options, "--", path]))
    if data.kind is Kind.TAR:
        return batchwell.tar.Samples(data.files, data.options.get("fields"))
    if data.kind is Kind.PARQUET:
        return batchwell.parquet.Rows(data.files, data.options.get("fields") or columns_of(data.files[0]))
    if data.kind is Kind.NPY:
        return batchwell.arrays.Rows(data.files)
    if data.kind is Kind.TOKENS:
        raise DataError(f"{path} holds tokens, and no pictures")
    if data.kind is Kind.HDF5:
        raise DataError(
            f"{path}: an HDF5 file may hold many sets of samples. `batchwell inspect` prints the code that "
            "loads them; put that in a function, and preview FILE.py:function."
        )
    return data.open()
