"""Shearing, shifting and rotating, for one image and for a batch. Both sample the same points."""

from __future__ import annotations

import numpy as np
import torch

from batchwell.augment.cpu import loops
from batchwell.augment.plan import Matrix, Size
from batchwell.images.pixels import Pixels


def warp_planes(planes: Pixels, matrix: Matrix, interpolation: str, fill: tuple[int, ...]) -> Pixels:
    """For one uint8 image, channels first, with one `fill` per channel."""
    a, b, shift_x, d, e, shift_y = matrix
    is_shift = (a, b, d, e) == (1, 0, 0, 1)
    if is_shift and shift_x % 1 == shift_y % 1 == 0:
        return _shifted(planes, int(shift_x), int(shift_y), fill)
    if interpolation != "nearest":
        size = planes.shape[1], planes.shape[2]
        return warp_batch(torch.from_numpy(planes)[None], matrix, interpolation, fill, size)[0].numpy()
    result = np.empty(planes.shape, np.uint8)
    loops.warp_nearest(planes, tuple(map(np.float32, matrix)), np.array(fill, np.uint8), result)
    return result


def warp_batch(
    images: torch.Tensor, matrix: Matrix, interpolation: str, fill: tuple[int, ...], size: Size
) -> torch.Tensor:
    """For uint8 images x channels x height x width on any device. The result has `size`."""
    count, channels, height, width = images.shape
    colour = torch.stack([images.new_full((), value) for value in fill]).view(1, channels, 1, 1)
    x, y = _points(matrix, *size, images.device)
    if interpolation == "nearest":
        padded = torch.cat([images.flatten(2), colour[..., 0].expand(count, -1, -1)], dim=2)
        return padded[:, :, _nearest(x, y, height, width)]
    grid = torch.stack([x.mul_(2 / width).sub_(1), y.mul_(2 / height).sub_(1)], dim=2)
    # The sampler pads with zeros, so the fill is taken off first. All planes share the one grid.
    planes = images.float().sub_(colour).reshape(1, -1, height, width)
    sampled = torch.nn.functional.grid_sample(planes, grid[None], "bilinear", align_corners=False)
    return sampled.view(count, channels, *size).add_(colour + 0.5).to(torch.uint8)


def _shifted(planes: Pixels, x: int, y: int, fill: tuple[int, ...]) -> Pixels:
    result = np.empty_like(planes)
    result[...] = np.array(fill, np.uint8)[:, None, None]
    result[:, _kept(-y), _kept(-x)] = planes[:, _kept(y), _kept(x)]
    return result


def _kept(shift: int) -> slice:
    """An axis without its first `shift` pixels, or without its last ones if that is negative."""
    if shift < 0:
        return slice(None, shift)
    return slice(shift, None)


def _points(
    matrix: Matrix, height: int, width: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    a, b, c, d, e, f = matrix
    x = torch.arange(width, dtype=torch.float32, device=device) + 0.5
    y = torch.arange(height, dtype=torch.float32, device=device)[:, None] + 0.5
    return a * x + (b * y + c), d * x + (e * y + f)


def _nearest(x: torch.Tensor, y: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """The flat position of each output pixel's source; one past the end where it lies outside."""
    x, y = x.floor().long(), y.floor().long()
    outside = (x < 0) | (x >= width) | (y < 0) | (y >= height)
    return y.mul_(width).add_(x).masked_fill_(outside, height * width)
