"""The eight orientations: finding a picture's in its metadata, and turning pixels and boxes by it."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable
from typing import NamedTuple

from batchwell.images.pixels import Box, Pixels

ORIENTATION_TAG = 0x0112
_EXIF_PREFIX = b"Exif\0\0"
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_ENTRY_BYTES = 12
# EXIF's types of numbers, as `struct` spells them. The tag should be of type 3, but writers use others.
_NUMBER_TYPES = {3: "H", 4: "I", 5: "II", 6: "b", 8: "h", 9: "i", 10: "ii", 11: "f", 12: "d"}


class Orientation(NamedTuple):
    """What makes stored pixels upright: step through rows and columns this way, then perhaps transpose."""

    row_step: int = 1
    column_step: int = 1
    transposed: bool = False

    def upright(self, stored: Pixels) -> Pixels:
        """A view of the stored pixels as they are meant to be seen."""
        mirrored = stored[:: self.row_step, :: self.column_step]
        if self.transposed:
            return mirrored.swapaxes(0, 1)
        return mirrored

    def stored(self, upright: Pixels) -> Pixels:
        """The opposite of `upright`."""
        if self.transposed:
            upright = upright.swapaxes(0, 1)
        return upright[:: self.row_step, :: self.column_step]

    def turned(self, size: tuple[int, int]) -> tuple[int, int]:
        """A stored (height, width) as the upright one, or the other way round."""
        if self.transposed:
            return size[1], size[0]
        return size

    def stored_box(self, upright: Box, stored_size: tuple[int, int]) -> Box:
        """Where a rectangle of the upright picture lies in the stored one."""
        top, left = self.turned(upright[:2])
        height, width = self.turned(upright[2:])
        if self.row_step < 0:
            top = stored_size[0] - top - height
        if self.column_step < 0:
            left = stored_size[1] - left - width
        return Box(top, left, height, width)


UPRIGHT = Orientation()
_BY_TAG: dict[object, Orientation] = {
    2: Orientation(1, -1),
    3: Orientation(-1, -1),
    4: Orientation(-1, 1),
    5: Orientation(1, 1, True),
    6: Orientation(-1, 1, True),
    7: Orientation(-1, -1, True),
    8: Orientation(1, -1, True),
}


def from_metadata(tag: object, xmp: bytes = b"") -> Orientation:
    """By the value of the EXIF tag, or where that is None by the XMP packet, as Pillow decides."""
    if tag is None and (found := _XMP_ORIENTATION.search(xmp)):
        tag = int(found[1])
    return _BY_TAG.get(tag, UPRIGHT)


def from_jpeg_segments(segments: Iterable[bytes]) -> Orientation:
    """By the APP1 segments of a JPEG. A long EXIF block runs over several."""
    exif = xmp = b""
    for segment in segments:
        if segment.startswith(_EXIF_PREFIX):
            exif += segment[len(_EXIF_PREFIX) :]
        elif segment.startswith(_XMP_PREFIX):
            xmp = segment
    return from_metadata(tag_in_exif(exif), xmp)


def tag_in_exif(block: bytes) -> float | None:
    """The value of the orientation tag, or None if the block has none that can be read.

    Cameras write many broken blocks. Viewers pass over those, where Pillow's parser warns or raises.
    """
    if not block:
        return None
    block = block.removeprefix(_EXIF_PREFIX).removeprefix(_EXIF_PREFIX)  # some writers double it
    order = "<" if block.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", block, 4)
        (entries,) = struct.unpack_from(order + "H", block, directory)
        first = directory + 2
        for entry in range(first, first + _ENTRY_BYTES * entries, _ENTRY_BYTES):
            if struct.unpack_from(order + "H", block, entry)[0] == ORIENTATION_TAG:
                return _first_number(block, entry, order)
    except (struct.error, ZeroDivisionError):
        pass
    return None


def _first_number(block: bytes, entry: int, order: str) -> float | None:
    """An entry is a tag, a type, a count, and four bytes that hold the values or say where they are."""
    kind, count, elsewhere = struct.unpack_from(order + "HII", block, entry + 2)
    if kind not in _NUMBER_TYPES or not count:
        return None
    number = struct.Struct(order + _NUMBER_TYPES[kind])
    start = entry + 8 if count * number.size <= 4 else elsewhere
    parts: tuple[float, ...] = number.unpack_from(block, start)
    if len(parts) == 2:  # a fraction
        return parts[0] / parts[1]
    return parts[0]
