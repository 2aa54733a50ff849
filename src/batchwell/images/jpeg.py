"""JPEG through libjpeg-turbo: the size from the header, then no more pixels than are wanted."""

from __future__ import annotations

import math
import re
import struct
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell.base.errors import DataError
from batchwell.images.libjpeg import pillows_libjpeg
from batchwell.images.orientation import Orientation, from_jpeg_segments
from batchwell.images.pixels import Box, Pixels
from batchwell.libraries.extras import require
from batchwell.storage.encoded import Encoded

simplejpeg = require("simplejpeg", "images")
Image = require("PIL.Image", "images")

SIGNATURE = b"\xff\xd8\xff"
_FRAME_HEADER = struct.Struct(">BHHB")  # bits, height, width, channels
_MARKER = re.compile(rb"\xff[^\x00\xff]")
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_FRAMES = frozenset({0xC2, 0xCA})
_LOSSY_FRAMES = _PROGRESSIVE_FRAMES | {0xC0, 0xC1, 0xC9}
_WITHOUT_LENGTH = frozenset({0x01, *range(0xD0, 0xDA)})
_METADATA, _SCAN = 0xE1, 0xDA
_CMYK_CHANNELS = 4
# Complaints of libjpeg about files that cameras and phones write, and that hold the whole picture.
_HARMLESS = re.compile("extraneous bytes|Invalid SOS parameters")
_LARGEST_KEPT_BUFFER = 64 << 20


@dataclass(frozen=True, slots=True)
class Jpeg:
    """A JPEG whose header has been read."""

    data: Encoded
    size: tuple[int, int]
    """Height and width as stored."""
    channels: int
    orientation: Orientation
    is_ordinary: bool
    """Whether `whole` can decode it: 8 bits, lossy, a usual sampling, and no oddity in the header."""
    is_progressive: bool
    scan_offset: int
    """Where the coded pixels begin."""

    def part(self, box: Box, shrink: int = 1, *, borrow: bool = False) -> Pixels:
        """`box.cut(self.whole(shrink))`, with as little decoding as it takes.

        Damage must raise whichever part is wanted, so the rest of the file is passed over only once it has
        decoded to its end.
        """
        libjpeg = pillows_libjpeg()
        # A progressive file is read whole in any case, and releases of libjpeg smooth a coarse one unalike.
        if libjpeg is None or self.channels == _CMYK_CHANNELS or self.is_progressive:
            return box.cut(self.whole(shrink, borrow=borrow))
        is_unchecked = not self.data.known_sound
        allocate = _borrowed if borrow else _fresh
        region = libjpeg.region(self.data, box, shrink, is_unchecked, allocate)
        if region is None:
            return box.cut(self.whole(shrink, borrow=borrow))  # which says what is wrong
        if is_unchecked and region.complaints:
            self.whole(8)  # raises unless they are harmless
        self.data.note_sound()
        return region.pixels

    def whole(self, shrink: int = 1, *, borrow: bool = False) -> Pixels:
        """The stored picture in RGB, at 1/`shrink` (1, 2, 4 or 8) of its size.

        A borrowed result is valid until this thread borrows again.
        """
        height, width = (math.ceil(side / shrink) for side in self.size)
        options: dict[str, Any] = {}
        if shrink > 1:
            options.update(min_height=height, min_width=width)
        if self.channels == _CMYK_CHANNELS:
            return _rgb_of_inks(self._decoded("CMYK", options))
        if borrow:
            options["buffer"] = _borrowed(height * width * 3)
        return self._decoded("RGB", options)

    def require_end_marker(self) -> None:
        """Raise DataError for a file that was cut short."""
        if self.data.find(b"\xff\xd9", self.scan_offset) < 0:
            raise _damaged(self.data, "it has no end marker")

    def _decoded(self, colours: str, options: dict[str, Any]) -> Pixels:
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(self.data, colours, strict=True, **options)
        except ValueError as complaint:
            if not _HARMLESS.search(str(complaint)):
                raise _damaged(self.data, complaint) from None
            self.require_end_marker()  # libjpeg reports only its first complaint
            try:
                pixels = simplejpeg.decode_jpeg(self.data, colours, strict=False, **options)
            except ValueError as error:
                raise _damaged(self.data, error) from None
        self.data.note_sound()
        return pixels


def read_header(data: Encoded) -> Jpeg:
    """What the segments before the first scan say. No pixels are decoded."""
    frame_kind, frame_start, metadata, position = None, 0, [], 2
    while marker := _MARKER.search(data, position):
        kind, position = marker[0][1], marker.end()
        if kind in _WITHOUT_LENGTH:
            continue
        start = position + 2
        position += int.from_bytes(data[position:start], "big")
        if kind == _SCAN:
            break
        if kind in _FRAMES and frame_kind is None:
            frame_kind, frame_start = kind, start
        elif kind == _METADATA and data.exif_orientation:
            metadata.append(data[start:position])
    if marker is None or frame_kind is None or frame_start + _FRAME_HEADER.size > len(data):
        raise _damaged(data, "its header is incomplete")
    bits, height, width, channels = _FRAME_HEADER.unpack_from(data, frame_start)
    check_size(data, height, width)
    size = height, width
    is_ordinary = frame_kind in _LOSSY_FRAMES and bits == 8 and _turbo_accepts_header(data, size)
    is_progressive = frame_kind in _PROGRESSIVE_FRAMES
    return Jpeg(data, size, channels, from_jpeg_segments(metadata), is_ordinary, is_progressive, position)


def check_size(data: Encoded, height: int, width: int) -> None:
    """Raise DataError for an image of any format that has no pixels, or more than its limit."""
    if not height or not width:
        raise DataError(f"{data.name}: the image has no pixels ({width} x {height})")
    if height * width > data.max_pixels:
        raise DataError(
            f"{data.name}: the image claims {width} x {height} pixels, over the limit of "
            f"{data.max_pixels:,}. If it is really that large, raise max_pixels."
        )


def _turbo_accepts_header(data: bytes, size: tuple[int, int]) -> bool:
    try:
        return tuple(simplejpeg.decode_jpeg_header(data)[:2]) == size
    except (ValueError, KeyError):
        return False


def _rgb_of_inks(inks: Pixels) -> Pixels:
    """Pillow's conversion, from which simplejpeg's own strays by two levels. JPEG stores inks inverted."""
    height, width, _ = inks.shape
    return np.array(Image.frombytes("CMYK", (width, height), inks, "raw", "CMYK;I").convert("RGB"))


def _damaged(data: Encoded, cause: object) -> DataError:
    return DataError(f"{data.name}: truncated or damaged JPEG: {cause}")


def _fresh(size: int) -> Pixels:
    return np.empty(size, np.uint8)


def _borrowed(size: int) -> Pixels:
    """Memory that this thread has used before, which spares it the faults of fresh pages."""
    if size > _LARGEST_KEPT_BUFFER:
        return _fresh(size)
    if len(_scratch.buffer) < size:
        _scratch.buffer = _fresh(size)
    return _scratch.buffer


class _Scratch(threading.local):
    """Each thread's buffer for borrowed results."""

    buffer: Pixels = np.empty(0, np.uint8)


_scratch = _Scratch()
