"""A plan's operations one after another, each on a view of the last one's result where it can be."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from batchwell.augment.cpu import loops
from batchwell.augment.cpu.blurring import blurred
from batchwell.augment.cpu.colours import recoloured
from batchwell.augment.cpu.erasures import erase_planes
from batchwell.augment.cpu.normalization import normalized
from batchwell.augment.cpu.resampling import resized, resized_part
from batchwell.augment.cpu.warps import warped
from batchwell.augment.picture import JpegPart, Picture, cropped, pixels_of, planes_of, private_pixels
from batchwell.augment.plan import (
    Blur,
    Crop,
    Erase,
    Mirror,
    Pad,
    Plan,
    Recolour,
    Scale,
    Shared,
    UpsideDown,
    Warp,
)
from batchwell.images.pixels import Pixels


def result_of(plan: Plan) -> Pixels | torch.Tensor:
    """An array or a tensor of its own."""
    if plan.output is None:
        return private_pixels(picture_after(plan, len(plan.operations)))
    return normalized(final_planes(plan), plan.output)


def final_planes(plan: Plan) -> Pixels:
    """After all operations, as channels x height x width. They are borrowed, as by `Jpeg.whole`."""
    return planes_of(pixels_of(picture_after(plan, len(plan.operations)), borrow=True))


def picture_after(plan: Plan, count: int) -> Picture:
    """After the first `count` operations. It may be a view of the source, or still undecoded."""
    picture = plan.source
    if isinstance(picture, Shared):
        picture = _shared_pixels(picture)
    waiting = collections.deque(plan.operations[:count])
    while waiting:
        picture = _after_next(picture, waiting)
    return picture


def _after_next(picture: Picture, waiting: collections.deque[Any]) -> Picture:
    """Takes the first operation off `waiting`, and any behind it that can be done in the same pass."""
    operation = waiting.popleft()
    if isinstance(operation, Recolour):
        recolours = [operation]
        while waiting and isinstance(waiting[0], Recolour):
            recolours.append(waiting.popleft())
        return _on_planes(recoloured, picture, recolours)
    if isinstance(operation, Scale) and waiting and isinstance(waiting[0], Crop):
        return resized_part(picture, operation, waiting.popleft().box)
    return _FUNCTIONS[type(operation)](picture, operation)


def _shared_pixels(shared: Shared) -> Pixels:
    if shared.pixels is None:
        shared.pixels = pixels_of(picture_after(shared.plan, len(shared.plan.operations)))
    return shared.pixels


def _pad(picture: Picture, pad: Pad) -> Pixels:
    height, width, *channels = picture.shape
    pixels = pixels_of(picture, borrow=True)
    if pad.mode != "constant":
        margins = [(pad.top, pad.size[0] - pad.top - height), (pad.left, pad.size[1] - pad.left - width)]
        mode: Any = pad.mode
        return np.asarray(np.pad(pixels, margins + [(0, 0)] * len(channels), mode))
    planes = planes_of(pixels)
    ground = np.empty((len(planes), *pad.size), np.uint8)
    ground[...] = np.array(pad.fill or 0, np.uint8).reshape(-1, 1, 1)
    ground[:, pad.top : pad.top + height, pad.left : pad.left + width] = planes
    return _shaped_like(picture, ground)


def _erase(picture: Picture, erase: Erase) -> Pixels:
    planes = _copied_planes(picture)
    erase_planes(planes, erase)
    return _shaped_like(picture, planes)


def _on_planes(function: Callable[[Pixels, Any], Pixels], picture: Picture, argument: Any) -> Pixels:
    """For a `function` that takes contiguous planes, and gives planes."""
    return _shaped_like(picture, function(_contiguous_planes(picture), argument))


def _contiguous_planes(picture: Picture) -> Pixels:
    if not isinstance(picture, JpegPart):
        view = planes_of(picture)
        if view.flags.c_contiguous and view.flags.writeable:
            return view
    return _copied_planes(picture)


def _copied_planes(picture: Picture) -> Pixels:
    view = planes_of(pixels_of(picture, borrow=True))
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
    Scale: resized,
    Mirror: lambda picture, mirror: pixels_of(picture)[:, ::-1],
    UpsideDown: lambda picture, flip: pixels_of(picture)[::-1],
    Warp: lambda picture, warp: _on_planes(warped, picture, warp),
    Blur: lambda picture, blur: _on_planes(blurred, picture, blur),
    Erase: _erase,
}
