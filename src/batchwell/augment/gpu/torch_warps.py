"""`cpu.warps` in torch operations. Both sample the same points."""

from __future__ import annotations

import torch

from batchwell.augment.cpu import warp_kernel
from batchwell.augment.plan import Matrix, Size

# The CPU's own formulas, uncompiled.
_linear, _cubic = warp_kernel.linear.py_func, warp_kernel.cubic.py_func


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
    if interpolation != "bilinear":
        is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        return torch.where(is_inside, _sampled_as_pillow(images, x, y, interpolation == "bicubic"), colour)
    grid = torch.stack([x.mul_(2 / width).sub_(1), y.mul_(2 / height).sub_(1)], dim=2)
    # The sampler pads with zeros, so the fill is taken off first. All planes share the one grid.
    planes = images.float().sub_(colour).reshape(1, -1, height, width)
    sampled = torch.nn.functional.grid_sample(planes, grid[None], "bilinear", align_corners=False)
    return sampled.view(count, channels, *size).add_(colour + 0.5).to(torch.uint8)


def _sampled_as_pillow(
    images: torch.Tensor, x: torch.Tensor, y: torch.Tensor, is_cubic: bool
) -> torch.Tensor:
    """The outermost pixels are repeated, and the result is rounded down."""
    height, width = images.shape[2:]
    if is_cubic:
        offsets, between = range(-1, 3), _cubic
    else:
        offsets, between = range(2), _linear
    x, y = x - 0.5, y - 0.5
    left, top = x.floor(), y.floor()
    columns = [(left + offset).clamp_(0, width - 1).long() for offset in offsets]
    rows = [(top + offset).clamp_(0, height - 1).long() for offset in offsets]
    lines = [between(*(images[:, :, row, column].float() for column in columns), x - left) for row in rows]
    values: torch.Tensor = between(*lines, y - top)
    return values.clamp_(0, 255).to(torch.uint8)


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
