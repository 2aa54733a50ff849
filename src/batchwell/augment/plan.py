"""A picture and what is to be done to it, with every random draw made. `cpu` and `gpu` carry it out."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from batchwell.augment.picture import Picture, as_picture, cropped
from batchwell.images.pixels import Box, Pixels
from batchwell.storage.encoded import MAX_PIXELS

Size = tuple[int, int]
"""Height and width."""
Matrix = tuple[float, float, float, float, float, float]
"""(a, b, c, d, e, f): the output's point (x, y) comes from (a x + b y + c, d x + e y + f) in the input.
The first pixel's centre is (0.5, 0.5)."""
PAD_MODES = ("constant", "edge", "reflect", "symmetric")


class Crop(NamedTuple):
    """Keeps only `box`."""

    box: Box


class Pad(NamedTuple):
    """Puts the picture on a ground of `size`, with its corner at `top` and `left`."""

    size: Size
    top: int
    left: int
    fill: tuple[int, ...] = ()
    """A level for each channel, or none for black."""
    mode: str = "constant"
    """One of `PAD_MODES`, as in `np.pad`. Only "constant" uses the fills."""
    mask_fill: int | None = None
    """None leaves it to the pipeline."""


class Scale(NamedTuple):
    """A resize."""

    size: Size
    interpolation: str
    antialias: bool = True


class Mirror(NamedTuple):
    """Left and right change places."""


class UpsideDown(NamedTuple):
    """Top and bottom change places."""


class Warp(NamedTuple):
    """A shear, shift or rotation that keeps the size."""

    matrix: Matrix
    interpolation: str
    """Under "bilinear" the picture's edge blends into the fill. Under "nearest", and Pillow's "bicubic" and
    "bilinear_as_pillow", a point has either the picture or the fill."""
    fill: tuple[int, ...]
    """A level for each channel."""
    mask_fill: int | None = None
    """None leaves it to the pipeline."""


class Recolour(NamedTuple):
    """Changes levels, and leaves each pixel in its place."""

    kernel: str
    """Its name in `cpu.colours`."""
    amount: float
    rounding: float
    """Added to a result before it is cut down to an integer."""


class Blur(NamedTuple):
    """A weighted mean. Along each axis, the neighbour at distance k has the weight decay ** (k * k)."""

    radii: tuple[int, int]
    """Down and across."""
    decay: float
    outermost: float = 1.0
    """A factor for the weight of the farthest neighbours."""
    mode: str = "reflect"
    """Or "edge": what lies beyond the picture, as in `np.pad`."""


class Erase(NamedTuple):
    """Overwrites `box`."""

    box: Box
    values: tuple[float, ...]
    """One for each channel."""
    noise_seed: int | None = None
    """With one, noise from the normal distribution is written in place of the values."""


Operation = Crop | Pad | Scale | Mirror | UpsideDown | Warp | Recolour | Blur | Erase


class Output(NamedTuple):
    """A tensor of `pixel * scale + offset`, channels x height x width, with an entry for each channel."""

    scale: tuple[float, ...]
    offset: tuple[float, ...]
    dtype: torch.dtype
    """With uint8 the levels stay as they are, so the scales must be 1 and the offsets 0."""
    channels_last: bool
    """In memory only."""
    erasures: tuple[Erase, ...] = ()
    """Done last, to the tensor."""


class Shared:
    """What several views begin with. The CPU makes its pixels once."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.pixels: Pixels | None = None


class Plan(NamedTuple):
    """A source, and the operations that are still to be done to it. Each method gives a new plan."""

    source: Picture | Shared
    shape: tuple[int, ...]
    """After the operations: height, width and, unless it is grey with two axes, channels."""
    operations: tuple[Operation, ...] = ()
    output: Output | None = None
    """None leaves it uint8 pixels."""

    @classmethod
    def of(cls, image: Any) -> Plan:
        """For anything that a step takes. Of a JPEG only the header is read."""
        if not isinstance(image, Plan):
            picture = as_picture(image)
            return cls(picture, picture.shape)
        if image.output is not None:
            raise TypeError("Normalize gives a Tensor, but the step after it takes uint8 pixels")
        return image

    @property
    def size(self) -> Size:
        """After the operations."""
        return self.shape[0], self.shape[1]

    @property
    def channels(self) -> int:
        """1 for grey, with or without an axis for it."""
        if len(self.shape) == 2:
            return 1
        return self.shape[2]

    def then(self, operation: Operation) -> Plan:
        """With one more operation, or with its effect where that takes no pixels."""
        if isinstance(operation, Crop):
            return self._cropped(operation)
        if isinstance(operation, Scale):
            return self._scaled(operation)
        if isinstance(operation, Pad):
            return self._padded(operation)
        return Plan(self.source, self.shape, (*self.operations, operation))

    def ending_in(self, output: Output | None) -> Plan:
        """With this as its output."""
        return Plan(self.source, self.shape, self.operations, output)

    def shared(self) -> Plan:
        """An empty plan on this one's result, for several views to extend."""
        return Plan(Shared(self), self.shape)

    def unshared(self) -> Plan:
        """The same work from the original picture on, as if there were no other view."""
        if not isinstance(self.source, Shared):
            return self
        plan = self.source.plan.unshared()
        for operation in self.operations:
            plan = plan.then(operation)
        return plan.ending_in(self.output)

    def _cropped(self, crop: Crop) -> Plan:
        """The crop goes as far forward as it can, so that no more than it needs is decoded or resized."""
        box = crop.box
        if isinstance(self.source, Shared):  # whoever extends it may need to see each operation
            return self._changing_size(crop, (box.height, box.width))
        if not self.operations:
            picture = cropped(self.source, box)
            return Plan(picture, picture.shape)
        last = self.operations[-1]
        if isinstance(last, Mirror):
            box = box._replace(left=self.size[1] - box.left - box.width)
        elif isinstance(last, UpsideDown):
            box = box._replace(top=self.size[0] - box.top - box.height)
        else:
            return self._changing_size(crop, (box.height, box.width))
        return Plan(self.source, self.shape, self.operations[:-1]).then(Crop(box)).then(last)

    def _scaled(self, scale: Scale) -> Plan:
        if scale.size == self.size:
            return self
        if max(self.shape[0], scale.size[0]) * scale.size[1] > MAX_PIXELS:
            raise ValueError(f"resizing {self.size} to {scale.size} needs more than {MAX_PIXELS:,} pixels")
        return self._changing_size(scale, scale.size)

    def _padded(self, pad: Pad) -> Plan:
        if pad.size == self.size:
            return self
        if pad.size[0] * pad.size[1] > MAX_PIXELS:
            raise ValueError(f"padding {self.size} to {pad.size} needs more than {MAX_PIXELS:,} pixels")
        return self._changing_size(pad, pad.size)

    def _changing_size(self, operation: Operation, size: Size) -> Plan:
        return Plan(self.source, size + self.shape[2:], (*self.operations, operation))


def is_whole_shift(matrix: Matrix) -> bool:
    """Whether it only moves the picture by whole pixels, so that every interpolation gives the same."""
    a, b, shift_x, d, e, shift_y = matrix
    return (a, b, d, e) == (1, 0, 0, 1) and shift_x % 1 == shift_y % 1 == 0


def different_shapes(
    name: str, shape: tuple[int, ...], other: str, other_shape: tuple[int, ...]
) -> RuntimeError:
    """The error for two samples whose results cannot be stacked."""
    return RuntimeError(
        f"images of shapes {shape} and {other_shape} cannot share a batch; crop or resize them to one size. "
        f"They are {name} and {other}."
    )
