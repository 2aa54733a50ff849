"""Parses the command line and runs one command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

from batchwell import DataError, __version__
from batchwell.cli.terminal import printable

_BAD_INPUT, _INTERRUPTED = 2, 130


class Command(NamedTuple):
    """One word after `batchwell`."""

    module: str
    """Below this package. It has `add_arguments(parser)`, and `run(arguments)` gives the exit status."""
    summary: str


COMMANDS = {
    "demo": Command(
        "demo", "train on a small real dataset, kill a worker on the way, and compare with torch's loader"
    ),
    "inspect": Command("data.inspect", "show what is in a data file or folder, and how to load it"),
    "verify": Command("data.verify", "read every sample and list the bad ones"),
    "index": Command("data.index", "write an index of tar shards, so that other machines open them at once"),
    "rechunk": Command("data.rechunk", "write a copy of an HDF5 file that is fast to read in shuffled order"),
    "check": Command("check.command", "test a dataset or loader before training on it"),
    "run": Command("run", "run an unedited script with batchwell's loader in place of torch's"),
    "replay": Command("replay", "rerun a failed sample in one process"),
    "preview": Command("preview.command", "draw a batch as the model sees it"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, by default the process's own, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="batchwell", description="Feed PyTorch training.")
    parser.add_argument("--version", action="version", version=f"batchwell {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.summary, description=command.summary)
        if words[:1] == [name]:  # only the chosen command is imported
            chosen = importlib.import_module(f"batchwell.cli.{command.module}")
            chosen.add_arguments(subparser)
    arguments = parser.parse_args(words)
    if arguments.command in ("run", "replay"):  # errors here are the user's own, and keep their traceback
        return int(chosen.run(arguments))
    try:
        return int(chosen.run(arguments))
    except (DataError, ModuleNotFoundError) as error:
        print(printable(f"batchwell {arguments.command}: {error}"), file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
