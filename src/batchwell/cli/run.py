"""`batchwell run`: an unedited script, with our loader under torch's name."""

from __future__ import annotations

import argparse
import functools
import os
import subprocess
import sys
from multiprocessing import util
from pathlib import Path
from typing import Any

import torch.utils.data

from batchwell import DataLoader
from batchwell.base.errors import warn
from batchwell.libraries.after_import import after_import
from batchwell.loader import hooks

_MOST_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the command's arguments."""
    parser.add_argument("script", help="the training script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")


def run(arguments: argparse.Namespace) -> int:
    """Become the script, with a start-up module on its path that calls `take_over`."""
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, arguments.script, *arguments.arguments]
    if os.name == "posix":
        os.execve(sys.executable, command, environment)  # signals are then the script's own
    return subprocess.call(command, env=environment)


def take_over() -> None:
    """Put our loader under torch's name, and print each loader's statistics at the end."""
    if torch.utils.data.DataLoader is DataLoader:
        return
    for module in (torch.utils.data, torch.utils.data.dataloader):
        vars(module)["DataLoader"] = DataLoader
    after_import("torchdata.stateful_dataloader", _say_that_torchdata_is_not_covered)
    made: list[tuple[str, int, Any]] = []
    hooks.listeners.append(
        lambda loader: made.append((type(loader.dataset).__name__, loader.num_workers, loader._tally))
    )
    util.Finalize(None, _print_stats, (made,), exitpriority=0)  # unlike atexit, also in spawned ranks


def _say_that_torchdata_is_not_covered() -> None:
    """Its checkpoints have a format of their own, so a script's old ones would no longer load."""
    loader_class = sys.modules["torchdata.stateful_dataloader"].StatefulDataLoader
    their_init = loader_class.__init__

    @functools.wraps(their_init)
    def init(*arguments: Any, **keywords: Any) -> None:
        warn(
            "`batchwell run` leaves torchdata's StatefulDataLoader as it is. batchwell.DataLoader takes the "
            "same arguments: import it in its place."
        )
        their_init(*arguments, **keywords)

    loader_class.__init__ = init


def _print_stats(made: list[tuple[str, int, Any]]) -> None:
    rank = f" on rank {os.environ['RANK']}" if "RANK" in os.environ else ""
    used = sorted((each for each in made if each[2].batches), key=lambda each: -each[2].batches)
    for name, workers, tally in used[:_MOST_SHOWN]:
        print(f"\nbatchwell, loader of {name}{rank}:\n{tally.summary(None, workers)}", file=sys.stderr)
    if len(used) > _MOST_SHOWN:
        print(f"\nbatchwell: and {len(used) - _MOST_SHOWN} more loaders{rank}", file=sys.stderr)
