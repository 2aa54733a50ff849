"""`batchwell rechunk SRC DST`."""

from __future__ import annotations

import argparse
import os
import signal
import sys

_MOST_LISTED = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    parser.add_argument("source", metavar="SRC", help="an HDF5 file; it is only read")
    parser.add_argument("target", metavar="DST", help="the copy; it must not exist")
    parser.add_argument("--axis", type=int, default=0, help="the axis that runs over samples (default: 0)")
    parser.add_argument(
        "--compression",
        choices=["keep", "none", "gzip", "lzf", "lz4", "zstd"],
        default="keep",
        help="anything but `keep` rewrites every dataset that has rows",
    )
    parser.add_argument(
        "--only", action="append", default=[], metavar="DATASET", help="rewrite only this; repeatable"
    )


def run(arguments: argparse.Namespace) -> int:
    """Write the copy, and print what has changed."""
    from batchwell.hdf5.tools.rechunk import rechunk

    # So that a job that is cancelled removes its draft.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        changes = rechunk(
            arguments.source, arguments.target, arguments.axis, arguments.compression, arguments.only
        )
    finally:
        signal.signal(signal.SIGTERM, previous)
    for change in changes[:_MOST_LISTED]:
        print(
            f"{change.name}: {change.old_chunks or 'no chunks'} -> {change.new_chunks or 'contiguous'}, "
            f"read waste {change.old_waste:,.0f}x -> {change.new_waste:,.0f}x"
        )
    if len(changes) > _MOST_LISTED:
        print(f"and {len(changes) - _MOST_LISTED} more")
    old, new = (os.path.getsize(path) / 2**20 for path in (arguments.source, arguments.target))
    print(
        f"Wrote and verified {arguments.target}: {new:,.1f} MiB, from {old:,.1f} MiB. "
        f"Datasets rewritten: {len(changes)}."
    )
    return 0
