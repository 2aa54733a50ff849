"""`batchwell demo`: real training that loses a worker, and races against torch's loader."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import torch

from batchwell.cli.demo import digits, photos


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    parser.add_argument("--no-photos", action="store_true", help="leave out the races on photographs")
    parser.add_argument("--seconds", type=float, default=2, help="how long each loader is timed (default 2)")


def run(arguments: argparse.Namespace) -> int:
    """The status is 1 if losing a worker has changed the weights."""
    torch.set_num_threads(1)  # the network is tiny, and the workers need the other cores
    with tempfile.TemporaryDirectory(prefix="batchwell-demo-") as folder:
        is_same = digits.train_twice(Path(folder), arguments.seconds)
        if not arguments.no_photos:
            photos.race_twice(Path(folder), arguments.seconds)
    return int(not is_same)
