"""What a worker tells the GPU to do for one batch: ragged buffers of files and pixels, and tables.

All pictures lie in one block of device memory, the arena. A row of a table reads one picture there through
an `ArenaView`, and writes a new one as planes. Cropping and mirroring only change the view, at no cost.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from batchwell.augment.gpu.form import Form
from batchwell.images.pixels import Box

Table = npt.NDArray[np.float64]
"""Rows of `COLUMNS` numbers. float64 holds both addresses and amounts exactly."""

# A row: its kind, an ArenaView, where it writes, the size that it writes, and the parameters of its kind.
KIND, VIEW, TARGET, NEW_HEIGHT, NEW_WIDTH, PARAMETERS, COLUMNS = 0, 1, 8, 9, 10, 11, 21
MOST_CHANNELS = 4
LOOKUP_BYTES = 256 * MOST_CHANNELS
"""Free in front of each target, for the tables of a kind that looks levels up."""


class ArenaView(NamedTuple):
    """A uint8 picture in the arena. Steps are in bytes, and negative for a mirrored one."""

    start: int
    row_step: int
    pixel_step: int
    channel_step: int
    height: int
    width: int
    channels: int

    @classmethod
    def interleaved(cls, start: int, height: int, width: int, channels: int) -> ArenaView:
        """A picture whose pixels have their channels side by side."""
        return cls(start, width * channels, channels, 1, height, width, channels)

    @classmethod
    def planar(cls, start: int, height: int, width: int, channels: int) -> ArenaView:
        """A picture that lies one channel after another."""
        return cls(start, width, 1, height * width, height, width, channels)

    def cropped(self, box: Box) -> ArenaView:
        """Only `box` of it."""
        start, row_step, pixel_step, channel_step, _, _, channels = self
        start += box.top * row_step + box.left * pixel_step
        return ArenaView(start, row_step, pixel_step, channel_step, box.height, box.width, channels)

    def mirrored(self) -> ArenaView:
        """Read from right to left."""
        start, row_step, pixel_step, channel_step, height, width, channels = self
        return ArenaView(
            start + (width - 1) * pixel_step, row_step, -pixel_step, channel_step, height, width, channels
        )

    def upside_down(self) -> ArenaView:
        """Read from bottom to top."""
        return self._replace(start=self.start + (self.height - 1) * self.row_step, row_step=-self.row_step)


class Kind(enum.IntEnum):
    """What a row does. The colour kinds are named as in `cpu.colours`."""

    # No parameters. The plain ones do not antialias.
    SCALE_NEAREST = 0
    SCALE_BILINEAR = 1
    SCALE_BICUBIC = 2
    PLAIN_BILINEAR = 3
    PLAIN_BICUBIC = 4
    # A matrix, and a fill for each channel.
    WARP_NEAREST = 5
    WARP_BILINEAR = 6
    WARP_BILINEAR_AS_PILLOW = 7
    WARP_BICUBIC = 8
    # Top, left, and a mode's number in `plan.PAD_MODES`. A constant ground is made by a warp.
    PAD = 9
    # Along one axis: 0 for down or 1 for across, then radius, decay, outermost and the mode's number.
    BLUR = 10
    # A box, a noise seed or `NO_NOISE`, and a value for each channel.
    ERASE = 11
    # From here on, an amount and a rounding.
    COLOR = 12
    HUE = 13
    SHARPEN = 14
    SHARPEN_INSIDE = 15
    # From here on, a level's result is the same all over a channel, so it is looked up.
    BRIGHTNESS = 16
    POSTERIZE = 17
    SOLARIZE = 18
    SOLARIZE_ADD = 19
    CONTRAST = 20
    AUTO_CONTRAST = 21
    EQUALIZE_AS_PILLOW = 22
    EQUALIZE_AS_OPENCV = 23
    # From here on, into a tensor, where the target is the picture's number.
    OUTPUT = 24  # `MOST_CHANNELS` scales, and as many offsets
    ERASE_OUTPUT = 25  # as `ERASE`; the size that it writes is the box's


NO_NOISE = -1
FIRST_LOOKUP = Kind.BRIGHTNESS


class Launch(NamedTuple):
    """Rows that do not depend on each other, so that one kernel runs them all."""

    first: int
    end: int
    most_pixels: int
    most_channels: int
    has_lookups: bool

    @classmethod
    def of(cls, table: Table, first: int, end: int) -> Launch:
        """For the rows from `first` up to `end`."""
        rows = table[first:end]
        most_pixels = (rows[:, NEW_HEIGHT] * rows[:, NEW_WIDTH]).max()
        most_channels = rows[:, VIEW + ArenaView._fields.index("channels")].max()
        has_lookups = rows[:, KIND].max() >= FIRST_LOOKUP
        return cls(first, end, int(most_pixels), int(most_channels), bool(has_lookups))


REGION = np.dtype(
    [(name, np.int64) for name in ("start", "length", "top", "left", "height", "width", "target")]
)
"""A JPEG in `Program.files`, the part of it that is wanted, and its place in the arena as interleaved RGB."""


@dataclass(frozen=True, slots=True)
class Round:
    """As many of a batch's pictures as the arena is to hold at once."""

    arena_bytes: int
    regions: npt.NDArray[np.void]
    pixels: slice
    """Of `Program.pixels`. They go to the end of the arena."""
    table: Table
    passes: list[Launch]
    """Every picture's first operation, then every second one, and so on."""
    outputs: dict[int, Launch]
    """By the number of the tensor that they write."""
    erasures: list[tuple[int, Launch]]
    """Each with the number of its tensor. They run in this order, as a picture's may overlap."""


@dataclass(frozen=True, slots=True)
class Program:
    """All the GPU's work for one batch."""

    forms: list[Form]
    """Of the tensors that it makes."""
    rounds: list[Round]
    files: npt.NDArray[np.uint8]
    pixels: Any
    """Flat uint8: an array of what workers have decoded, or a tensor on any device."""

    @property
    def arena_bytes(self) -> int:
        """What its largest round needs."""
        return max((round_.arena_bytes for round_ in self.rounds), default=0)
