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


class Crop(NamedTuple):
    """Keeps only `box`."""

    box: Box


class Pad(NamedTuple):
    """Puts the picture on a black ground of `size`, with its corner at `top` and `left`."""

    size: Size
    top: int
    left: int


class Scale(NamedTuple):
    """An antialiased resize."""

    size: Size
    interpolation: str


class Mirror(NamedTuple):
    """Left and right change places."""


class Warp(NamedTuple):
    """A shear, shift or rotation that keeps the size."""

    matrix: Matrix
    interpolation: str
    fill: tuple[int, ...]
    """A level for each channel."""


class Recolour(NamedTuple):
    """Changes levels, and leaves each pixel in its place."""

    kernel: str
    """Its name in `cpu.colours.KERNELS`."""
    amount: float
    rounding: float
    """Added to a result before it is cut down to an integer."""


Operation = Crop | Pad | Scale | Mirror | Warp | Recolour


class Output(NamedTuple):
    """A tensor of `pixel * scale + offset`, channels x height x width, with an entry for each channel."""

    scale: tuple[float, ...]
    offset: tuple[float, ...]
    dtype: torch.dtype
    channels_last: bool
    """In memory only."""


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
            return self._changing_size(operation, operation.size)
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
        if self.operations or isinstance(self.source, Shared):
            return self._changing_size(crop, (crop.box.height, crop.box.width))
        picture = cropped(self.source, crop.box)  # so that no more than this is decoded
        return Plan(picture, picture.shape)

    def _scaled(self, scale: Scale) -> Plan:
        if scale.size == self.size:
            return self
        if max(self.shape[0], scale.size[0]) * scale.size[1] > MAX_PIXELS:
            raise ValueError(f"resizing {self.size} to {scale.size} needs more than {MAX_PIXELS:,} pixels")
        return self._changing_size(scale, scale.size)

    def _changing_size(self, operation: Operation, size: Size) -> Plan:
        return Plan(self.source, size + self.shape[2:], (*self.operations, operation))


def different_shapes(
    name: str, shape: tuple[int, ...], other: str, other_shape: tuple[int, ...]
) -> RuntimeError:
    """The error for two samples whose results cannot be stacked."""
    return RuntimeError(
        f"images of shapes {shape} and {other_shape} cannot share a batch; crop or resize them to one size. "
        f"They are {name} and {other}."
    )
