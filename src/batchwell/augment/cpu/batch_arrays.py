"""A batch that pictures are written straight into."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from batchwell.augment.cpu.execution import result_of
from batchwell.augment.cpu.normalization import as_tensor
from batchwell.augment.plan import Plan
from batchwell.base.source import BatchRequest
from batchwell.images.pixels import Pixels


class BatchArrays:
    """One batch array for each tensor that a sample consists of, in the order in which they are made."""

    def __init__(self, request: BatchRequest) -> None:
        self._request = request
        self._arrays: list[Pixels] = []
        self._tensors: list[torch.Tensor] = []

    def ending_in(self, row: int) -> Callable[[Plan], Any]:
        """What finishes the plans of one sample."""
        numbers = itertools.count()
        return lambda plan: result_of(plan, functools.partial(self._cell, row, next(numbers), plan))

    def collated(self, sample: Any) -> Any:
        """The columns, nested as the tensors of any one `sample` are."""
        return _nested_like(sample, iter(self._tensors))

    def _cell(self, row: int, number: int, plan: Plan, shape: tuple[int, ...], dtype: Any) -> Pixels:
        if number == len(self._arrays):
            assert plan.output is not None
            self._arrays.append(self._request.empty((len(self._request.indices), *shape), dtype))
            self._tensors.append(as_tensor(self._arrays[-1], plan.output))
        column = self._arrays[number]
        if column.shape[1:] != shape:
            # An error here would blame this sample, so the caller compares the shapes afterwards.
            return np.empty(shape, dtype)
        cell: Pixels = column[row]
        return cell


def _nested_like(sample: Any, columns: Iterator[torch.Tensor]) -> Any:
    if isinstance(sample, tuple):
        return [_nested_like(view, columns) for view in sample]
    return next(columns)
