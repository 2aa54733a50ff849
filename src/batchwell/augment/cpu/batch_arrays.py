"""A batch that pictures are written straight into."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from batchwell.augment.cpu.execution import final_planes
from batchwell.augment.cpu.normalization import STORED_AS, as_tensor, stored_shape, write_normalized
from batchwell.augment.plan import Output, Plan
from batchwell.base.source import BatchRequest
from batchwell.images.pixels import Pixels


@dataclass(slots=True)
class Written:
    """Stands for a tensor that lies in the batch. It is much cheaper to make."""

    shape: tuple[int, ...]
    memory: Pixels
    output: Output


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

    def collated(self, samples: list[Any]) -> Any:
        """The columns, nested as the tensors of each sample are."""
        if all(map(_is_written, samples)):
            return _nested_like(samples[0], iter(self._tensors))
        # A converted pipeline has made a tensor by itself, as it does of a grey picture.
        return default_collate([_tensors_of(sample) for sample in samples])

    def _write(self, row: int, number: int, plan: Plan) -> Written:
        output = plan.output
        assert output is not None
        planes = final_planes(plan)
        shape = stored_shape(plan.size, output)
        if number == len(self._arrays):
            rows = len(self._request.indices)
            self._arrays.append(self._request.empty((rows, *shape), STORED_AS[output.dtype]))
            self._tensors.append(as_tensor(self._arrays[-1], output))
        memory = self._arrays[number][row]
        # An error here would blame this sample, so the caller compares the shapes afterwards.
        if memory.shape != shape or memory.dtype != STORED_AS[output.dtype]:
            memory = np.empty(shape, STORED_AS[output.dtype])
        write_normalized(planes, output, memory)
        return Written((len(output.scale), *plan.size), memory, output)


def _is_written(sample: Any) -> bool:
    if isinstance(sample, tuple):
        return all(map(_is_written, sample))
    return isinstance(sample, Written)


def _tensors_of(sample: Any) -> Any:
    if isinstance(sample, tuple):
        return tuple(map(_tensors_of, sample))
    if isinstance(sample, Written):
        return as_tensor(sample.memory, sample.output)
    return sample


def _nested_like(sample: Any, columns: Iterator[torch.Tensor]) -> Any:
    if isinstance(sample, tuple):
        return [_nested_like(view, columns) for view in sample]
    return next(columns)
