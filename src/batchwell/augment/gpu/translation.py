"""From plans to a program: a place in the arena for every picture, and a row for every operation."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from batchwell.augment.cpu.colours import changes_nothing
from batchwell.augment.gpu import program as layout
from batchwell.augment.gpu.form import Form
from batchwell.augment.gpu.program import ArenaView, Kind, Launch, Program, Round
from batchwell.augment.picture import JpegPart
from batchwell.augment.plan import (
    PAD_MODES,
    Blur,
    Crop,
    Erase,
    Mirror,
    Output,
    Pad,
    Plan,
    Recolour,
    Scale,
    Size,
    UpsideDown,
    Warp,
)
from batchwell.images.jpeg import Jpeg
from batchwell.images.pixels import Box

Empty = Callable[[tuple[int, ...], Any], Any]
"""Like `np.empty`."""
ROUND_BYTES = 256 << 20
"""A round takes no further picture once it needs this much of the arena."""
ROUND_JPEG_PIXELS = 1 << 26
"""Nor once its files hold so many pixels, for which nvJPEG may take memory of its own."""
_ALIGNMENT = 256
_ENGINE_MARGIN = 4096  # free bytes on both sides of a region, in case the engines write past it
_LEAST_REGION_SIDE = 64  # smaller regions have not been tried on the engines
_AS_IT_IS = Output((1.0,) * layout.MOST_CHANNELS, (0.0,) * layout.MOST_CHANNELS, torch.uint8, False)
_ZEROS = (0.0,) * (layout.COLUMNS - layout.PARAMETERS)
_KINDS = {kind.name.lower(): int(kind) for kind in Kind}

Place = tuple[int, int]
"""The number of a tensor, and of a picture in it."""
_Work = tuple[int, Size, tuple[float, ...]]
"""Of a row: its kind, the size that it writes, and its parameters."""


def translate(forms: list[Form], plans: list[list[Plan]], empty: Empty) -> Program:
    """For a list of unshared plans for each form. Their sources are pixels, or JPEGs for the engines."""
    by_source: dict[int, list[tuple[Plan, Place]]] = defaultdict(list)
    for tensor, column in enumerate(plans):
        for picture, plan in enumerate(column):
            origin = plan.source.jpeg if isinstance(plan.source, JpegPart) else plan.source
            by_source[id(origin)].append((plan, (tensor, picture)))
    writer = _Writer()
    files: list[bytes] = []
    pixels: list[Any] = []
    for users in by_source.values():
        source = users[0][0].source
        if isinstance(source, JpegPart):
            files.append(source.jpeg.data)
            _write_views_of_jpeg(writer, source.jpeg, users)
        else:
            assert isinstance(source, np.ndarray)
            pixels.append(source.ravel().data)
            _write_views_of_pixels(writer, source.shape, users)
        writer.end_picture()
    return Program(forms, writer.rounds(), _joined(files, empty), _joined(pixels, empty))


def translate_tensor(form: Form, plans: list[Plan], images: torch.Tensor, channels_first: bool) -> Program:
    """For a plan for each of `images`, which are the sources whatever the plans say."""
    writer = _Writer()
    if channels_first:
        channels, height, width = images.shape[1:]
        view_at = ArenaView.planar
    else:
        height, width, channels = images.shape[1:]
        view_at = ArenaView.interleaved
    for picture, plan in enumerate(plans):
        start = writer.take_pixels(height * width * channels)
        writer.write(view_at(start, height, width, channels), plan, (0, picture))
        writer.end_picture()
    return Program([form], writer.rounds(), np.empty(0, np.uint8), images.contiguous().view(-1))


def _write_views_of_jpeg(writer: _Writer, jpeg: Jpeg, users: list[tuple[Plan, Place]]) -> None:
    """One region is decoded for all of them."""
    boxes: list[Box] = [plan.source.box for plan, _ in users]  # type: ignore[union-attr]
    covering = functools.reduce(_covering, boxes)
    if covering.height < _LEAST_REGION_SIDE or covering.width < _LEAST_REGION_SIDE:
        covering = _enlarged(covering, jpeg.size)
    region = writer.take_region(jpeg, covering)
    for box, (plan, place) in zip(boxes, users, strict=True):
        view = region
        if box != covering:
            view = region.cropped(Box(box.top - covering.top, box.left - covering.left, *box[2:]))
        writer.write(view, plan, place)


def _write_views_of_pixels(writer: _Writer, shape: tuple[int, ...], users: list[tuple[Plan, Place]]) -> None:
    height, width, channels = (*shape, 1)[:3]
    view = ArenaView.interleaved(writer.take_pixels(height * width * channels), height, width, channels)
    for plan, place in users:
        writer.write(view, plan, place)


def _covering(one: Box, other: Box) -> Box:
    top, left = min(one.top, other.top), min(one.left, other.left)
    bottom = max(one.top + one.height, other.top + other.height)
    right = max(one.left + one.width, other.left + other.width)
    return Box(top, left, bottom - top, right - left)


def _enlarged(box: Box, picture_size: Size) -> Box:
    """To the least size of a region, within the picture."""
    height, width = max(box.height, _LEAST_REGION_SIDE), max(box.width, _LEAST_REGION_SIDE)
    return Box(min(box.top, picture_size[0] - height), min(box.left, picture_size[1] - width), height, width)


def _joined(parts: list[Any], empty: Empty) -> Any:
    joined = empty((sum(map(len, parts)),), np.uint8)
    content, start = joined.data, 0
    for part in parts:
        content[start : start + len(part)] = part
        start += len(part)
    return joined


class _Writer:
    """Collects rows, round by round.

    A round's pixels are uploaded in one piece, whose size is known only at its end. So they count up from
    address 0, all else counts down from there, and `_close_round` shifts everything into the arena.
    """

    def __init__(self) -> None:
        self._rounds: list[Round] = []
        self._file_bytes = 0
        self._earlier_pixel_bytes = 0
        self._open_round()

    def take_pixels(self, size: int) -> int:
        """The address of the next `size` bytes of `Program.pixels`."""
        self._above += size
        return self._above - size

    def take_region(self, jpeg: Jpeg, box: Box) -> ArenaView:
        """Where the engines will put `box` of the next file in `Program.files`."""
        target = self._reserve(3 * box.height * box.width + _ENGINE_MARGIN, _ENGINE_MARGIN)
        self._regions.append((self._file_bytes, len(jpeg.data), *box, target))
        self._file_bytes += len(jpeg.data)
        self._jpeg_pixels += jpeg.size[0] * jpeg.size[1]
        return ArenaView.interleaved(target, box.height, box.width, 3)

    def write(self, view: ArenaView, plan: Plan, place: Place) -> None:
        """The rows that take `view` through the plan's operations, and into its place in the batch."""
        depth = 0
        for operation in plan.operations:
            if isinstance(operation, Crop):
                view = view.cropped(operation.box)
            elif isinstance(operation, Mirror):
                view = view.mirrored()
            elif isinstance(operation, UpsideDown):
                view = view.upside_down()
            else:
                for kind, size, parameters in _WORK[type(operation)](operation, view):
                    target = self._reserve(size[0] * size[1] * view.channels, layout.LOOKUP_BYTES)
                    self._passes[depth] += (kind, *view, target, *size, *_filled(parameters))
                    view = ArenaView.planar(target, *size, view.channels)
                    depth += 1
        tensor, picture = place
        output = plan.output or _AS_IT_IS
        parameters = _output_parameters(output.scale, output.offset)
        self._outputs[tensor] += (_KINDS["output"], *view, picture, view.height, view.width, *parameters)
        for turn, erase in enumerate(output.erasures):
            size, parameters = erase.box[2:], _filled(_erase_parameters(erase))
            self._erasures[tensor, turn] += (_KINDS["erase_output"], *view, picture, *size, *parameters)

    def end_picture(self) -> None:
        """Call after all views of a source. Only there can a round end."""
        if self._above + self._below >= ROUND_BYTES or self._jpeg_pixels >= ROUND_JPEG_PIXELS:
            self._close_round()

    def rounds(self) -> list[Round]:
        """All rounds, once the last picture has ended."""
        if self._outputs:
            self._close_round()
        return self._rounds

    def _reserve(self, size: int, in_front: int) -> int:
        """The address of `size` new bytes below all others, with `in_front` free bytes before them."""
        self._below += math.ceil(size / _ALIGNMENT) * _ALIGNMENT + in_front
        return in_front - self._below

    def _open_round(self) -> None:
        self._above = self._below = 0  # bytes taken on each side of address 0
        self._jpeg_pixels = 0
        self._regions: list[tuple[int, ...]] = []
        # The rows' numbers, one after another.
        self._passes: dict[int, list[float]] = defaultdict(list)
        self._outputs: dict[int, list[float]] = defaultdict(list)
        self._erasures: dict[tuple[int, int], list[float]] = defaultdict(list)  # by tensor and turn

    def _close_round(self) -> None:
        groups = [*self._passes.values(), *self._outputs.values(), *self._erasures.values()]
        table = np.concatenate([np.array(group, np.float64) for group in groups]).reshape(-1, layout.COLUMNS)
        table[:, layout.VIEW] += self._below
        table[table[:, layout.KIND] < Kind.OUTPUT, layout.TARGET] += self._below
        regions = np.array(self._regions, layout.REGION)
        regions["target"] += self._below
        launches = _launches(table, (len(group) // layout.COLUMNS for group in groups))
        passes = [next(launches) for _ in self._passes]
        outputs = {tensor: next(launches) for tensor in self._outputs}
        erasures = [(tensor, next(launches)) for tensor, _ in self._erasures]
        pixels = slice(self._earlier_pixel_bytes, self._earlier_pixel_bytes + self._above)
        self._rounds.append(
            Round(self._below + self._above, regions, pixels, table, passes, outputs, erasures)
        )
        self._earlier_pixel_bytes = pixels.stop
        self._open_round()


def _launches(table: layout.Table, counts: Iterable[int]) -> Iterator[Launch]:
    first = 0
    for count in counts:
        yield Launch.of(table, first, first + count)
        first += count


def _scale_work(scale: Scale, view: ArenaView) -> Iterator[_Work]:
    if scale.antialias or scale.interpolation == "nearest":
        yield _KINDS["scale_" + scale.interpolation], scale.size, ()
    else:
        yield _KINDS["plain_" + scale.interpolation], scale.size, ()


def _warp_work(warp: Warp, view: ArenaView) -> Iterator[_Work]:
    yield _KINDS["warp_" + warp.interpolation], (view.height, view.width), warp.matrix + warp.fill


def _pad_work(pad: Pad, view: ArenaView) -> Iterator[_Work]:
    if pad.mode == "constant":
        yield _KINDS["warp_nearest"], pad.size, (1, 0, -pad.left, 0, 1, -pad.top, *pad.fill)
    else:
        yield _KINDS["pad"], pad.size, (pad.top, pad.left, PAD_MODES.index(pad.mode))


def _blur_work(blur: Blur, view: ArenaView) -> Iterator[_Work]:
    """An axis at a time, which reads far fewer pixels, and rounds once more than the CPU."""
    for axis, radius in enumerate(blur.radii):
        if radius:
            parameters = axis, radius, blur.decay, blur.outermost, PAD_MODES.index(blur.mode)
            yield _KINDS["blur"], (view.height, view.width), parameters


def _erase_work(erase: Erase, view: ArenaView) -> Iterator[_Work]:
    yield _KINDS["erase"], (view.height, view.width), _erase_parameters(erase)


def _recolour_work(recolour: Recolour, view: ArenaView) -> Iterator[_Work]:
    if not changes_nothing(recolour, view.channels):
        yield _KINDS[recolour.kernel], (view.height, view.width), (recolour.amount, recolour.rounding)


# The rows that each operation needs, for a picture that lies in the view.
_WORK: dict[type, Callable[[Any, ArenaView], Iterator[_Work]]] = {
    Scale: _scale_work,
    Warp: _warp_work,
    Pad: _pad_work,
    Blur: _blur_work,
    Erase: _erase_work,
    Recolour: _recolour_work,
}


def _erase_parameters(erase: Erase) -> tuple[float, ...]:
    if erase.noise_seed is None:
        return (*erase.box, layout.NO_NOISE, *erase.values)
    return (*erase.box, erase.noise_seed)


@functools.lru_cache(maxsize=64)
def _output_parameters(scale: tuple[float, ...], offset: tuple[float, ...]) -> tuple[float, ...]:
    """The scales and then the offsets, each filled up to `MOST_CHANNELS`."""
    spare = _ZEROS[len(scale) : layout.MOST_CHANNELS]
    return _filled((*scale, *spare, *offset))


def _filled(parameters: tuple[float, ...]) -> tuple[float, ...]:
    """With zeros to the row's end."""
    return parameters + _ZEROS[len(parameters) :]
