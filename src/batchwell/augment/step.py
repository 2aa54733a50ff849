"""The base of every transform, and how one fills a whole batch in place."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from batchwell.augment.picture import JpegPart, private_pixels
from batchwell.base.scope import transforming
from batchwell.base.source import BatchRequest
from batchwell.images.orientation import Pixels

Empty = Callable[[tuple[int, ...], Any], Pixels]


class Step:
    """Called with encoded bytes, a uint8 array (height x width x channels) or a PIL image."""

    def __call__(self, image: Any) -> Any:
        return finished(self._apply(image, np.empty))

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({settings})"

    @property
    def takes_encoded(self) -> bool:
        """Tells sources to hand over bytes."""
        return True

    @property
    def runs_user_code(self) -> bool:
        return not is_ours(self)

    def fill_batch(self, request: BatchRequest, read: Callable[[int], Any]) -> Any | None:
        """The collated results for `read(index)`, each written straight into the batch. None declines."""
        if not is_ours(self) or not self._ends_in_tensors() or not len(request.indices):
            return None
        columns = _Columns(request)
        for row, index in request.samples():
            image = read(index)
            with transforming():
                result = self._apply(image, columns.empty_in(row))
        return _collated(result, iter(columns.arrays))

    def _apply(self, image: Any, empty: Empty) -> Any:
        """The result, perhaps a view or still undecoded. A resulting tensor lies in memory from `empty`."""
        raise NotImplementedError

    def _ends_in_tensors(self) -> bool:
        """Whether all that `_apply` returns lies in memory from `empty`, in the order it was asked for."""
        return False


def is_ours(step: Any) -> bool:
    """False for any other callable, and for a subclass that does its own thing when called."""
    return isinstance(step, Step) and type(step).__call__ is Step.__call__


def finished(result: Any) -> Any:
    is_pixels = isinstance(result, np.ndarray) and result.ndim in (2, 3) and result.size
    return private_pixels(result) if is_pixels or isinstance(result, JpegPart) else result


def interpolation_name(interpolation: Any, known: Collection[str]) -> str:
    name = getattr(interpolation, "value", interpolation)  # torchvision's InterpolationMode has one
    if name not in known:
        raise ValueError(f"interpolation must be one of {', '.join(known)}, not {interpolation!r}")
    return str(name)


class _Columns:
    """One batch array for each tensor that a sample consists of."""

    def __init__(self, request: BatchRequest) -> None:
        self._request = request
        self.arrays: list[Pixels] = []

    def empty_in(self, row: int) -> Empty:
        existing = iter(self.arrays[:])

        def empty(shape: tuple[int, ...], dtype: Any) -> Pixels:
            column = next(existing, None)
            if column is None:
                column = self._request.empty((len(self._request.indices), *shape), dtype)
                self.arrays.append(column)
            if column.shape[1:] != shape:
                raise RuntimeError(
                    f"images of shapes {column.shape[1:]} and {shape} cannot share a batch; "
                    "crop or resize them to one size"
                )
            return column[row]  # type: ignore[no-any-return]

        return empty


def _collated(sample: Any, columns: Iterator[Pixels]) -> Any:
    if isinstance(sample, tuple):
        return [_collated(view, columns) for view in sample]
    return torch.from_numpy(next(columns))
