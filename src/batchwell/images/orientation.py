"""The eight EXIF orientations: reading the tag, and turning pixels and boxes by it."""

from __future__ import annotations

import struct
from typing import NamedTuple

from batchwell.images.pixels import Box, Pixels

ORIENTATION_TAG = 0x0112


class Orientation(NamedTuple):
    """What makes stored pixels upright: step through rows and columns this way, then perhaps transpose."""

    row_step: int = 1
    column_step: int = 1
    transposed: bool = False

    def upright(self, stored: Pixels) -> Pixels:
        mirrored = stored[:: self.row_step, :: self.column_step]
        return mirrored.swapaxes(0, 1) if self.transposed else mirrored

    def stored(self, upright: Pixels) -> Pixels:
        return (upright.swapaxes(0, 1) if self.transposed else upright)[:: self.row_step, :: self.column_step]

    def turned(self, size: tuple[int, int]) -> tuple[int, int]:
        return (size[1], size[0]) if self.transposed else size

    def stored_box(self, upright: Box, stored_size: tuple[int, int]) -> Box:
        top, left = self.turned(upright[:2])
        height, width = self.turned(upright[2:])
        top = top if self.row_step > 0 else stored_size[0] - top - height
        left = left if self.column_step > 0 else stored_size[1] - left - width
        return Box(top, left, height, width)


UPRIGHT = Orientation()
_BY_TAG = {
    2: Orientation(1, -1),
    3: Orientation(-1, -1),
    4: Orientation(-1, 1),
    5: Orientation(1, 1, True),
    6: Orientation(-1, 1, True),
    7: Orientation(-1, -1, True),
    8: Orientation(1, -1, True),
}


def from_tag(value: object) -> Orientation:
    return _BY_TAG.get(value, UPRIGHT) if isinstance(value, int) else UPRIGHT


def from_exif(block: bytes) -> Orientation:
    """The orientation in an EXIF block. Cameras write many broken blocks; viewers take those as upright."""
    block = block.removeprefix(b"Exif\0\0")
    order = "<" if block.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", block, 4)
        (count,) = struct.unpack_from(order + "H", block, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", block, entry)
            if tag == ORIENTATION_TAG:
                return from_tag(struct.unpack_from(order + ("I" if kind == 4 else "H"), block, entry + 8)[0])
    except struct.error:
        pass
    return UPRIGHT
