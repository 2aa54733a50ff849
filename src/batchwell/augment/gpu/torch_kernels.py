"""A program's table in torch operations, for any device. It is slower than Triton, but needs no compiler."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from batchwell.augment.cpu.warps import warp_batch
from batchwell.augment.gpu import program as layout
from batchwell.augment.gpu import torch_colours
from batchwell.augment.gpu.form import Form
from batchwell.augment.gpu.program import ArenaView, Kind, Launch, Round
from batchwell.augment.plan import Size

_MOST_AT_ONCE = 1 << 23  # bytes of pictures; operations make several float copies of them


def run(round_: Round, arena: Tensor, forms: list[Form], tensors: list[Tensor]) -> None:
    """As `triton_kernels.run`."""
    for launch in round_.passes:
        for row, images, targets in _alike(round_, launch, arena):
            size = int(row[layout.NEW_HEIGHT]), int(row[layout.NEW_WIDTH])
            results = _operated(images, Kind(int(row[layout.KIND])), size, row[layout.PARAMETERS :])
            for target, result in zip(targets, results, strict=True):
                arena[target : target + result.numel()].view(result.shape).copy_(result)
    for number, launch in round_.outputs.items():
        form = forms[number]
        pictures = form.as_planes(tensors[number])
        for row, images, targets in _alike(round_, launch, arena):
            results = _scaled_and_offset(images, form, row[layout.PARAMETERS :])
            for target, result in zip(targets, results, strict=True):
                pictures[target].copy_(result)


def _alike(round_: Round, launch: Launch, arena: Tensor) -> Iterator[tuple[list[float], Tensor, list[int]]]:
    """Rows that differ only in where they read and write: one of them, their pictures, and their targets."""
    groups: dict[Any, list[list[float]]] = defaultdict(list)
    for row in round_.table[launch.first : launch.end].tolist():
        view = _view_of(row)
        work = (row[layout.KIND], view.height, view.width, view.channels, *row[layout.NEW_HEIGHT :])
        groups[work].append(row)
    for (_, height, width, channels, *_), rows in groups.items():
        step = max(_MOST_AT_ONCE // (height * width * channels), 1)
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            images = torch.stack([_planes(arena, _view_of(row)) for row in part])
            yield part[0], images, [int(row[layout.TARGET]) for row in part]


def _view_of(row: list[float]) -> ArenaView:
    return ArenaView._make(map(int, row[layout.VIEW : layout.TARGET]))


def _planes(arena: Tensor, view: ArenaView) -> Tensor:
    if view.pixel_step < 0:  # which torch has no view for
        return _planes(arena, view.mirrored()).flip(2)
    steps = view.channel_step, view.row_step, view.pixel_step
    return arena.as_strided(
        (view.channels, view.height, view.width), steps, arena.storage_offset() + view.start
    )


def _operated(images: Tensor, kind: Kind, size: Size, parameters: list[Any]) -> Tensor:
    family, _, interpolation = kind.name.lower().partition("_")
    if family == "scale":
        return _resized(images, size, interpolation)
    if family == "warp":
        fill = tuple(map(int, parameters[6 : 6 + images.shape[1]]))
        return warp_batch(images, tuple(parameters[:6]), interpolation, fill, size)
    return torch_colours.KERNELS[kind.name.lower()](images, parameters[0], parameters[1])


def _resized(images: Tensor, size: Size, interpolation: str) -> Tensor:
    if interpolation != "nearest":
        values = torch.nn.functional.interpolate(images.float(), size, mode=interpolation, antialias=True)
        return values.add_(0.5).clamp_(0, 255).to(torch.uint8)
    for axis, length in enumerate(size, 2):
        doubled_centres = 2 * torch.arange(length, device=images.device) + 1
        images = images.index_select(axis, doubled_centres * images.shape[axis] // (2 * length))
    return images


def _scaled_and_offset(images: Tensor, form: Form, parameters: list[float]) -> Tensor:
    if form.dtype is torch.uint8:
        return images
    values = images.expand(-1, form.channels, -1, -1).float()  # grey is repeated
    for channel in range(form.channels):
        values[:, channel].mul_(parameters[channel]).add_(parameters[layout.MOST_CHANNELS + channel])
    return values
