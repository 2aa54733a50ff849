"""A program's table in torch operations, for any device. It is slower than Triton, but needs no compiler."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from batchwell.augment.gpu import program as layout
from batchwell.augment.gpu import torch_colours
from batchwell.augment.gpu.form import Form
from batchwell.augment.gpu.program import ArenaView, Kind, Launch, Round
from batchwell.augment.gpu.torch_erasures import erase_pictures
from batchwell.augment.gpu.torch_warps import warp_batch
from batchwell.augment.plan import PAD_MODES, Erase, Size
from batchwell.images.pixels import Box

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
    for number, launch in round_.erasures:
        pictures = forms[number].as_planes(tensors[number])
        for row in round_.table[launch.first : launch.end].tolist():
            erase = _erase_in(row[layout.PARAMETERS :], pictures.shape[1])
            erase_pictures(pictures[int(row[layout.TARGET])], erase)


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
    if view.row_step < 0:
        return _planes(arena, view.upside_down()).flip(1)
    steps = view.channel_step, view.row_step, view.pixel_step
    return arena.as_strided(
        (view.channels, view.height, view.width), steps, arena.storage_offset() + view.start
    )


def _operated(images: Tensor, kind: Kind, size: Size, parameters: list[Any]) -> Tensor:
    family, _, interpolation = kind.name.lower().partition("_")
    if family in ("scale", "plain"):
        return _resized(images, size, interpolation, antialias=family == "scale")
    if family == "warp":
        fill = tuple(map(int, parameters[6 : 6 + images.shape[1]]))
        return warp_batch(images, tuple(parameters[:6]), interpolation, fill, size)
    if family == "pad":
        return _padded(images, size, *map(int, parameters[:3]))
    if family == "blur":
        return _blurred(images, *parameters[:5])
    if family == "erase":
        erase_pictures(images, _erase_in(parameters, images.shape[1]))  # they are a stacked copy
        return images
    return torch_colours.KERNELS[kind.name.lower()](images, parameters[0], parameters[1])


def _erase_in(parameters: list[float], channels: int) -> Erase:
    *box, seed = map(int, parameters[:5])
    erase = Erase(Box(*box), tuple(parameters[5 : 5 + channels]))
    if seed == layout.NO_NOISE:
        return erase
    return erase._replace(noise_seed=seed)


def _padded(images: Tensor, size: Size, top: int, left: int, mode: int) -> Tensor:
    return _extended(_extended(images, 2, top, size[0], mode), 3, left, size[1], mode)


def _extended(images: Tensor, axis: int, before: int, new_length: int, mode: int) -> Tensor:
    """Along one axis, as `np.pad` does it in the mode that has this number."""
    places = torch.arange(-before, new_length - before, device=images.device)
    length = images.shape[axis]
    if PAD_MODES[mode] == "symmetric":
        places = places % (2 * length)
        places = torch.minimum(places, 2 * length - 1 - places)
    elif PAD_MODES[mode] == "reflect" and length > 1:
        places = places % (2 * length - 2)
        places = torch.minimum(places, 2 * length - 2 - places)
    return images.index_select(axis, places.clamp_(0, length - 1))


def _blurred(
    images: Tensor, direction: float, reach: float, decay: float, outermost: float, mode: float
) -> Tensor:
    axis, radius = 2 + int(direction), int(reach)
    weights = [decay ** (distance * distance) for distance in range(-radius, radius + 1)]
    weights[0] = weights[-1] = weights[0] * outermost
    length, total = images.shape[axis], sum(weights)
    padded = _extended(images, axis, radius, length + 2 * radius, int(mode)).float()
    result = padded.new_full(images.shape, 0.5)
    for start, weight in enumerate(weights):
        result.add_(padded.narrow(axis, start, length), alpha=weight / total)
    return result.to(torch.uint8)


def _resized(images: Tensor, size: Size, interpolation: str, antialias: bool) -> Tensor:
    if interpolation != "nearest":
        values = torch.nn.functional.interpolate(
            images.float(), size, mode=interpolation, antialias=antialias
        )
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
