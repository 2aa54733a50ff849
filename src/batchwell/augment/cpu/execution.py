"""A plan's operations one after another, each on a view of the last one's result where it can be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from batchwell.augment.cpu import colours, loops
from batchwell.augment.cpu.normalization import Empty, normalized
from batchwell.augment.cpu.resampling import resized
from batchwell.augment.cpu.warps import warp_planes
from batchwell.augment.picture import JpegPart, Picture, cropped, pixels_of, planes_of, private_pixels
from batchwell.augment.plan import Crop, Mirror, Pad, Plan, Recolour, Scale, Shared, Warp
from batchwell.images.pixels import Pixels


def result_of(plan: Plan, empty: Empty = np.empty) -> Pixels | torch.Tensor:
    """An array of its own, or a tensor in memory from `empty`."""
    picture = picture_after(plan, len(plan.operations))
    if plan.output is None:
        return private_pixels(picture)
    return normalized(planes_of(pixels_of(picture, borrow=True)), plan.output, empty)


def picture_after(plan: Plan, count: int) -> Picture:
    """After the first `count` operations. It may be a view of the source, or still undecoded."""
    picture = plan.source
    if isinstance(picture, Shared):
        picture = _shared_pixels(picture)
    for operation in plan.operations[:count]:
        picture = _FUNCTIONS[type(operation)](picture, operation)
    return picture


def _shared_pixels(shared: Shared) -> Pixels:
    if shared.pixels is None:
        shared.pixels = pixels_of(picture_after(shared.plan, len(shared.plan.operations)))
    return shared.pixels


def _pad(picture: Picture, pad: Pad) -> Pixels:
    height, width, *channels = picture.shape
    ground = np.zeros((*pad.size, *channels), np.uint8)
    ground[pad.top : pad.top + height, pad.left : pad.left + width] = pixels_of(picture, borrow=True)
    return ground


def _warp(picture: Picture, warp: Warp) -> Pixels:
    planes = warp_planes(_contiguous_planes(picture), warp.matrix, warp.interpolation, warp.fill)
    return _shaped_like(picture, planes)


def _recolour(picture: Picture, recolour: Recolour) -> Pixels:
    kernel = colours.KERNELS[recolour.kernel]
    return _shaped_like(picture, kernel(_contiguous_planes(picture), recolour.amount, recolour.rounding))


def _contiguous_planes(picture: Picture) -> Pixels:
    view = planes_of(pixels_of(picture, borrow=True))
    is_borrowed = isinstance(picture, JpegPart)
    if view.flags.c_contiguous and view.flags.writeable and not is_borrowed:
        return view
    planes = np.empty(view.shape, np.uint8)
    loops.copy(view, planes)
    return planes


def _shaped_like(picture: Picture, planes: Pixels) -> Pixels:
    if len(picture.shape) == 2:
        return planes.squeeze(0)
    return planes.transpose(1, 2, 0)


_FUNCTIONS: dict[type, Callable[[Picture, Any], Picture]] = {
    Crop: lambda picture, crop: cropped(picture, crop.box),
    Pad: _pad,
    Scale: lambda picture, scale: resized(picture, scale.size, scale.interpolation),
    Mirror: lambda picture, mirror: pixels_of(picture)[:, ::-1],
    Warp: _warp,
    Recolour: _recolour,
}
