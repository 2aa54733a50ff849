"""Taking samples from any dataset or loader, and taking them apart."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from batchwell import DataError

_MAX_NESTING = 16
_OBJECT_KEYS = ("boxes", "labels", "keypoints", "masks")
# JPEG, PNG, GIF, WebP, AVIF, TIFF and BMP. Other bytes may be text, which is no fault.
_PICTURE_FILE = re.compile(
    rb"(?s)\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftypavif|II\*\0|MM\0\*|BM....\0"
)


class Leaf(NamedTuple):
    """One innermost thing in a sample."""

    key: Any
    """That of the nearest dict around it, or None."""
    value: Any
    """Tensors, PIL images and the bytes of image files have become arrays."""


def take_samples(data: Any, count: int) -> list[Any]:
    """A loader's first batch taken apart, or samples from all over a dataset."""
    if isinstance(data, IterableDataset):
        return list(itertools.islice(data, count))
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        generator = np.random.default_rng(torch.initial_seed())
        indices = generator.choice(len(data), min(count, len(data)), replace=False)
        return [data[index] for index in indices.tolist()]
    if not hasattr(data, "__iter__"):
        raise DataError(f"expected a dataset or a loader, not {type(data).__name__}")
    gives_single_samples = hasattr(data, "batch_sampler") and data.batch_sampler is None
    if gives_single_samples:
        return list(itertools.islice(data, count))
    return _samples_in(next(iter(data), []), count)


def leaves_of(value: Any, key: Any = None, depth: int = 0) -> Iterator[Leaf]:
    """All of them, in order."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        if value.is_floating_point():
            value = value.float()  # NumPy has no bfloat16
        yield Leaf(key, value.numpy())
    elif hasattr(value, "getbands"):  # a PIL image
        yield Leaf(key, np.asarray(value if names_a_mask(key) else value.convert("RGB")))
    elif _is_picture_file(value):
        yield Leaf(key, _decoded(value, key))
    elif depth >= _MAX_NESTING:
        yield Leaf(key, value)
    elif isinstance(value, Mapping):
        for name, part in value.items():
            yield from leaves_of(part, name, depth + 1)
    elif not isinstance(value, list | tuple) or not value:
        yield Leaf(key, value)
    elif (
        key in _OBJECT_KEYS and len({np.shape(part) for part in value}) == 1
    ):  # with an entry for each object
        yield Leaf(key, np.array(value))
    elif len(value) > 1 and all(isinstance(part, str) for part in value):  # such as words, and so no caption
        yield Leaf(key, np.array(value))
    else:
        for part in value:
            yield from leaves_of(part, key, depth + 1)


def names_a_mask(key: Any) -> bool:
    """Such as "mask", "masks" or a shard's "mask.png"."""
    return isinstance(key, str) and "mask" in key


def _is_picture_file(value: Any) -> bool:
    return isinstance(value, bytes) and _PICTURE_FILE.match(value) is not None


def _decoded(data: bytes, key: Any) -> Any:
    from batchwell.images import decode  # late, so that `--help` works without its libraries

    return decode(data, "unchanged" if names_a_mask(key) else "RGB")


def _samples_in(batch: Any, count: int) -> list[Any]:
    if _is_images_and_dicts(batch):
        return list(zip(*batch, strict=True))[:count]
    rows = _row_count(batch)
    if isinstance(batch, list):
        holds_whole_samples = all(isinstance(each, tuple | Mapping) for each in batch)
        is_columns = any(_is_files(each) for each in batch) or any(map(_holds_stacked_images, batch))
        if rows is None or (holds_whole_samples and not is_columns):
            return batch[:count]
    if rows is None:
        return [batch]
    return [_row_of(batch, None, row, rows) for row in range(min(rows, count))]


def _is_images_and_dicts(batch: Any) -> bool:
    """As detection models take them: a sequence of images, and one of their targets."""
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        return False
    images, targets = batch
    return isinstance(images, list | tuple) and _is_dicts(targets) and len(images) == len(targets)


def _is_dicts(part: Any) -> bool:
    """One for each sample. Several views, each a dict with a batch of images, are not."""
    is_dicts = isinstance(part, list | tuple) and all(isinstance(each, Mapping) for each in part)
    return is_dicts and len(part) > 0 and not _holds_stacked_images(part)


def _is_files(part: Any) -> bool:
    """Whether it is a collated column of undecoded pictures."""
    return isinstance(part, list | tuple) and len(part) > 0 and all(map(_is_picture_file, part))


def _holds_stacked_images(batch: Any) -> bool:
    return any(getattr(part, "ndim", 0) >= 4 for part in _parts_of(batch))


def _row_count(batch: Any) -> int | None:
    """That of its first column of pictures."""
    for part in _parts_of(batch):
        if _is_files(part) or getattr(part, "ndim", 0) >= 3:
            return len(part)
    return None


def _parts_of(batch: Any, depth: int = 0) -> Iterator[Any]:
    """`batch`, and all containers and things within it."""
    yield batch
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, list | tuple) and depth < _MAX_NESTING:
        for part in batch:
            yield from _parts_of(part, depth + 1)


def _row_of(part: Any, key: Any, row: int, rows: int, depth: int = 0) -> Any:
    """One sample's share of a collated batch."""
    if _is_column(part, key) and len(part) == rows:
        return part[row]
    if isinstance(part, Mapping) and depth < _MAX_NESTING:
        return {name: _row_of(inner, name, row, rows, depth + 1) for name, inner in part.items()}
    if isinstance(part, list | tuple) and depth < _MAX_NESTING:
        return [_row_of(inner, key, row, rows, depth + 1) for inner in part]
    return None


def _is_column(part: Any, key: Any) -> bool:
    if not isinstance(part, list | tuple):
        return getattr(part, "ndim", 0) >= 1
    return key in _OBJECT_KEYS or _is_dicts(part) or all(isinstance(each, str | bytes) for each in part)
