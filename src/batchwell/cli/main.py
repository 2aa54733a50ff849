"""Parses the command line and runs one command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from batchwell import DataError, __version__
from batchwell.cli.terminal import printable

# Each is a module of this package with `add_arguments(parser)` and `run(arguments) -> exit status`.
COMMANDS = {
    "demo": "train on a small real dataset, kill a worker on the way, and compare with torch's loader",
    "inspect": "show what is in an HDF5 file, LMDB or image tree, and how to load it",
    "verify": "read every sample and list the bad ones",
    "rechunk": "write a copy of an HDF5 file that is fast to read in shuffled order",
    "check": "test a dataset or loader before training on it",
    "run": "run an unedited script with batchwell's loader in place of torch's",
    "replay": "rerun a failed sample in one process",
    "preview": "draw a batch as the model sees it",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="batchwell", description="Feed PyTorch training.")
    parser.add_argument("--version", action="version", version=f"batchwell {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:  # only the chosen command is imported
            command = importlib.import_module(f"batchwell.cli.{name}")
            command.add_arguments(subparser)
    arguments = parser.parse_args(words)
    if arguments.command in ("run", "replay"):  # errors here are the user's own, and keep their traceback
        return int(command.run(arguments))
    try:
        return int(command.run(arguments))
    except (DataError, ModuleNotFoundError) as error:
        print(printable(f"batchwell {arguments.command}: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
