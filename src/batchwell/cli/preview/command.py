"""`batchwell preview`: a labelled grid of one batch, with its normalization undone."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any

import torch

from batchwell import DataError
from batchwell.cli.factory import load_factory
from batchwell.cli.preview.cells import caption_of
from batchwell.cli.preview.grid import Cell, draw_grid
from batchwell.cli.preview.pipeline import Normalization, find_classes, find_normalization
from batchwell.cli.preview.samples import leaves_of, take_samples
from batchwell.cli.preview.stored import stored_samples
from batchwell.cli.preview.views import views_of
from batchwell.libraries.extras import require

_MAX_COUNT = 1024
_NAMES_CODE = re.compile(r"\.py(:.*)?$|:[^\W\d]\w*$")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    parser.add_argument(
        "target",
        metavar="FILE.py:factory",
        help="gives a dataset or a loader; or the path of the data itself",
    )
    parser.add_argument("--fields", help="with a path to tar or Parquet files: those to read, as in jpg,cls")
    parser.add_argument("-o", "--output", type=Path, default=Path("preview.png"), help="default: preview.png")
    parser.add_argument("-n", "--count", type=int, default=24, help="the most samples to draw (default: 24)")
    parser.add_argument(
        "--seed", type=int, default=0, help="for the choice of samples and their augmentation"
    )
    parser.add_argument("--mean", type=float, nargs="+", help="the normalization, if it cannot be found")
    parser.add_argument("--std", type=float, nargs="+")


def run(arguments: argparse.Namespace) -> int:
    """Write the picture, and say what was done to the colours."""
    _check_options(arguments)
    torch.manual_seed(arguments.seed)
    cells, remarks = _cells(_data(arguments), arguments)
    if not cells:
        raise DataError(f"{arguments.target} gives no samples")
    try:
        draw_grid(cells).save(arguments.output)
    except OSError as error:
        raise DataError(f"{arguments.output}: cannot be written: {error.strerror or error}") from None
    print(f"Wrote {len(cells)} samples to {arguments.output}.", *sorted(remarks))
    return 0


def _check_options(arguments: argparse.Namespace) -> None:
    formats = require("PIL.Image", "images").registered_extensions()
    if formats.get(arguments.output.suffix.lower()) not in ("PNG", "JPEG", "WEBP"):
        raise DataError(f"{arguments.output}: the output's name must end in .png, .jpg or .webp")
    if not 1 <= arguments.count <= _MAX_COUNT:
        raise DataError(f"--count must be from 1 to {_MAX_COUNT}")
    if (arguments.mean is None) != (arguments.std is None):
        raise DataError("give --mean and --std together")


def _data(arguments: argparse.Namespace) -> Any:
    if _NAMES_CODE.search(arguments.target):
        return load_factory(arguments.target)
    return stored_samples(arguments.target, arguments.fields)


def _cells(data: Any, arguments: argparse.Namespace) -> tuple[list[Cell], set[str]]:
    """A cell for each sample, and the remarks of `as_rgb`."""
    normalization = (
        Normalization(arguments.mean, arguments.std) if arguments.mean else find_normalization(data)
    )
    classes = find_classes(data)
    cells = []
    remarks: set[str] = set()
    for sample in take_samples(data, arguments.count):
        leaves = list(leaves_of(sample))
        views = views_of(leaves, normalization, classes)
        remarks.update(view.remark for view in views)
        if not views:
            kinds = (str(getattr(leaf.value, "shape", type(leaf.value).__name__)) for leaf in leaves[:8])
            raise DataError(f"{arguments.target} gives no images: a sample holds {', '.join(kinds)}")
        cells.append(Cell(views, caption_of(leaves, classes)))
    return cells, remarks - {""}
