"""`batchwell preview`: a labelled grid of one batch, with its normalization undone."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from batchwell import DataError
from batchwell.cli.factory import load_factory
from batchwell.cli.preview.grid import Cell, draw_grid
from batchwell.libraries.extras import require

_MAX_COUNT = 1024
_WRAPPED = ("dataset", "datasets", "transform", "transforms", "steps", "batch_transform")
_LABEL_KEYS = ("label", "labels", "target", "targets", "class", "y")
_MAX_NESTING = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="FILE.py:factory", help="gives a dataset or a loader")
    parser.add_argument("-o", "--output", type=Path, default=Path("preview.png"), help="default: preview.png")
    parser.add_argument("-n", "--count", type=int, default=24, help="the most samples to draw (default: 24)")
    parser.add_argument(
        "--seed", type=int, default=0, help="for the choice of samples and their augmentation"
    )
    parser.add_argument("--mean", type=float, nargs="+", help="the normalization, if it cannot be found")
    parser.add_argument("--std", type=float, nargs="+")


def run(arguments: argparse.Namespace) -> int:
    formats = require("PIL.Image", "images").registered_extensions()
    if formats.get(arguments.output.suffix.lower()) not in ("PNG", "JPEG", "WEBP"):
        raise DataError(f"{arguments.output}: the output's name must end in .png, .jpg or .webp")
    if not 1 <= arguments.count <= _MAX_COUNT:
        raise DataError(f"--count must be from 1 to {_MAX_COUNT}")
    if (arguments.mean is None) != (arguments.std is None):
        raise DataError("give --mean and --std together")
    torch.manual_seed(arguments.seed)
    data = load_factory(arguments.target)
    parts = list(_parts(data))
    normalization = (arguments.mean, arguments.std) if arguments.mean else _normalization(parts)
    classes: list[Any] = next(
        (part.classes for part in parts if isinstance(getattr(part, "classes", None), list)), []
    )
    cells = []
    remarks: set[str] = set()
    for sample in _samples(data, arguments.count):
        leaves = list(_leaves(sample))
        images = [leaf for _, leaf in leaves if _is_image(leaf)]
        if not images:
            kinds = ", ".join(str(getattr(leaf, "shape", type(leaf).__name__)) for _, leaf in leaves[:8])
            raise DataError(f"{arguments.target} gives no images: a sample holds {kinds}")
        shown = [_as_shown(image, normalization) for image in images]
        remarks.update(remark for _, remark in shown)
        cells.append(Cell([pixels for pixels, _ in shown], _caption(leaves, classes)))
    if not cells:
        raise DataError(f"{arguments.target} gives no samples")
    try:
        draw_grid(cells).save(arguments.output)
    except OSError as error:
        raise DataError(f"{arguments.output}: cannot be written: {error.strerror or error}") from None
    print(f"Wrote {len(cells)} samples to {arguments.output}.", *sorted(filter(None, remarks)))
    return 0


def _samples(data: Any, count: int) -> list[Any]:
    """A loader's first batch taken apart, or samples from all over a dataset."""
    if isinstance(data, IterableDataset):
        return list(itertools.islice(data, count))
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        generator = np.random.default_rng(torch.initial_seed())
        return [data[index] for index in generator.choice(len(data), min(count, len(data)), False).tolist()]
    if not hasattr(data, "__iter__"):
        raise DataError(f"expected a dataset or a loader, not {type(data).__name__}")
    if getattr(data, "batch_sampler", True) is None:
        return list(itertools.islice(data, count))
    batch: Any = next(iter(data), [])
    leaves = list(_leaves(batch))
    stacks = [leaf for _, leaf in leaves if isinstance(leaf, np.ndarray) and leaf.ndim >= 3]
    if not stacks or (isinstance(batch, list) and all(isinstance(each, tuple | Mapping) for each in batch)):
        return list(batch[:count]) if isinstance(batch, list) else [batch]  # not collated
    rows = len(stacks[0])
    columns = [
        (key, leaf) for key, leaf in leaves if isinstance(leaf, np.ndarray) and leaf.shape[:1] == (rows,)
    ]
    return [[{key: column[row]} for key, column in columns] for row in range(min(rows, count))]


def _leaves(value: Any, key: Any = None, depth: int = 0) -> Iterator[tuple[Any, Any]]:
    """(the nearest dict key, value), with tensors and PIL images as arrays."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        yield key, (value.float() if value.is_floating_point() else value).numpy()
    elif hasattr(value, "getbands"):
        yield key, np.asarray(value.convert("RGB"))
    elif isinstance(value, Mapping) and depth < _MAX_NESTING:
        for name, part in value.items():
            yield from _leaves(part, name, depth + 1)
    elif isinstance(value, list | tuple) and value and depth < _MAX_NESTING:
        if len(value) > 1 and all(isinstance(part, str) for part in value):  # a collated column of text
            yield key, np.array(value)
            return
        for part in value:
            yield from _leaves(part, key, depth + 1)
    else:
        yield key, value


def _is_image(leaf: Any) -> bool:
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "buif" or not leaf.size:
        return False
    if leaf.ndim == 2:
        return bool(min(leaf.shape) > 5)  # not a list of boxes
    return leaf.ndim == 3 and bool({leaf.shape[0], leaf.shape[2]} & {1, 3, 4})


def _as_shown(image: Any, normalization: tuple[Any, Any] | None) -> tuple[Any, str]:
    """uint8 RGB, and a sentence on what was done to get it."""
    if image.ndim == 2:
        image = image[..., None]
    elif image.shape[2] not in (1, 3, 4) or (image.shape[0] in (1, 3) and image.dtype != np.uint8):
        image = image.transpose(1, 2, 0)
    remark = ""
    if image.dtype != np.uint8:
        is_float, channels = image.dtype.kind == "f", image.shape[2]
        image = image.astype(np.float64)
        finite = image[np.isfinite(image)]
        low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
        if is_float and normalization and all(len(values) in (1, channels) for values in normalization):
            mean, std = (np.array(values) for values in normalization)
            image, remark = (
                image * std + mean,
                f"Undid mean {mean.round(4).tolist()}, std {std.round(4).tolist()}.",
            )
        elif not is_float or low < 0 or high > 1:
            image = (image - low) / ((high - low) or 1)
            remark = (
                "Stretched values of unknown range to black and white; --mean and --std give true colours."
            )
        image = (np.nan_to_num(image).clip(0, 1) * 255).round().astype(np.uint8)
    return np.broadcast_to(image[..., :3], (*image.shape[:2], 3)), remark


def _caption(leaves: list[tuple[Any, Any]], classes: list[Any]) -> str:
    """The sample's scalars. The label, the first unless a key says otherwise, gets its class name."""
    scalars = [(key, np.asarray(leaf).item()) for key, leaf in leaves if _is_scalar(leaf)]
    scalars.sort(key=lambda pair: pair[0] not in _LABEL_KEYS)
    words = [f"{value:.4g}" if isinstance(value, float) else str(value) for _, value in scalars[:3]]
    if scalars and type(scalars[0][1]) is int and 0 <= scalars[0][1] < len(classes):
        words[0] = f"{classes[scalars[0][1]]} ({words[0]})"
    return ", ".join(words)


def _is_scalar(leaf: Any) -> bool:
    return isinstance(leaf, int | float | str | np.generic) or (
        isinstance(leaf, np.ndarray) and leaf.size == 1
    )


def _parts(owner: Any, depth: int = 0) -> Iterator[Any]:
    """`owner`, and the datasets and transforms within it."""
    yield owner
    for name in _WRAPPED if depth < _MAX_NESTING else ():
        inner = getattr(owner, name, None)
        is_many = isinstance(inner, list | tuple) and name != "dataset"
        for part in inner if is_many else [] if inner is None else [inner]:  # type: ignore[union-attr]
            yield from _parts(part, depth + 1)


def _normalization(parts: list[Any]) -> tuple[Any, Any] | None:
    """The mean and std of the one Normalize in use, ours or torchvision's."""
    found = {
        tuple(tuple(np.asarray(values, float).ravel().tolist()) for values in (part.mean, part.std))
        for part in parts
        if "Normalize" in type(part).__name__ and hasattr(part, "mean") and hasattr(part, "std")
    }
    return found.pop() if len(found) == 1 else None  # type: ignore[return-value]
