"""A batch of `images.Pairs`, whose pictures are written straight into it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from batchwell.augment.cpu.batch_arrays import BatchArrays
from batchwell.augment.plan import different_shapes
from batchwell.augment.step import Step
from batchwell.augment.targets.sample import with_targets
from batchwell.base.source import BatchRequest

ReadPair = Callable[[int], dict[str, Any]]
"""From a sample's index to the keywords that the pipeline is called with."""


def filled_pairs(step: Step, request: BatchRequest, read: ReadPair) -> Any:
    """[images, masks], or that for each view. `step` ends in tensors."""
    arrays, results, names = BatchArrays(request), [], []
    for row, index in request.samples():
        targets = read(index)
        image = targets.pop("image")
        results.append(step._result(with_targets(image, targets), arrays.ending_in(row)))
        names.append(image.name)
    images = arrays.collated([_images_in(result) for result in results])
    return _with_masks(images, results, names, request)


def _images_in(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_images_in, result))
    return result["image"]


def _with_masks(images: Any, results: Sequence[Any], names: list[str], request: BatchRequest) -> Any:
    if isinstance(images, list):
        views = zip(images, zip(*results, strict=True), strict=True)
        return [_with_masks(column, view, names, request) for column, view in views]
    for key in ("image", "mask"):
        shapes = [tuple(result[key].shape) for result in results]
        for name, shape in zip(names, shapes, strict=True):
            if shape != shapes[0]:
                raise different_shapes(names[0], shapes[0], name, shape)
    masks = [result["mask"] for result in results]
    stacked = request.empty((len(masks), *masks[0].shape), np.result_type(*{mask.dtype for mask in masks}))
    return [images, torch.from_numpy(np.stack(masks, out=stacked))]
