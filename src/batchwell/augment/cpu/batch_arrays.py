"""A batch that pictures are written straight into."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from batchwell.augment.cpu.execution import final_planes
from batchwell.augment.cpu.normalization import STORED_AS, as_tensor, stored_shape, write_normalized
from batchwell.augment.plan import Plan
from batchwell.base.source import BatchRequest
from batchwell.images.pixels import Pixels


@dataclass(slots=True)
class Written:
    """Stands for a tensor that lies in the batch."""

    shape: tuple[int, ...]


class BatchArrays:
    """One batch array for each tensor that a sample consists of, in the order in which they are made."""

    def __init__(self, request: BatchRequest) -> None:
        self._request = request
        self._arrays: list[Pixels] = []
        self._tensors: list[torch.Tensor] = []

    def ending_in(self, row: int) -> Callable[[Plan], Written]:
        """What finishes the plans of one sample."""
        numbers = itertools.count()
        return lambda plan: self._write(row, next(numbers), plan)

    def collated(self, sample: Any) -> Any:
        """The columns, nested as the tensors of any one `sample` are."""
        return _nested_like(sample, iter(self._tensors))

    def _write(self, row: int, number: int, plan: Plan) -> Written:
        output = plan.output
        assert output is not None
        planes = final_planes(plan)
        shape = stored_shape(plan.size, output)
        if number == len(self._arrays):
            rows = len(self._request.indices)
            self._arrays.append(self._request.empty((rows, *shape), STORED_AS[output.dtype]))
            self._tensors.append(as_tensor(self._arrays[-1], output))
        column = self._arrays[number]
        # An error here would blame this sample, so the caller compares the shapes afterwards.
        if column.shape[1:] == shape:
            write_normalized(planes, output, column[row])
        return Written((len(output.scale), *plan.size))


def _nested_like(sample: Any, columns: Iterator[torch.Tensor]) -> Any:
    if isinstance(sample, tuple):
        return [_nested_like(view, columns) for view in sample]
    return next(columns)
