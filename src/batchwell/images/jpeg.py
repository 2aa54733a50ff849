"""JPEG through libjpeg-turbo: the size from the header, then no more pixels than are wanted."""

from __future__ import annotations

import re
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwell.base.errors import DataError
from batchwell.images.libjpeg import pillows_libjpeg
from batchwell.images.orientation import UPRIGHT, Orientation, from_exif
from batchwell.images.pixels import Box, Pixels
from batchwell.libraries.extras import require
from batchwell.storage.encoded import Encoded

simplejpeg = require("simplejpeg", "images")

SIGNATURE = b"\xff\xd8\xff"
_MARKER = re.compile(rb"\xff[^\x00\xff]")
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_FRAMES = frozenset({0xC2, 0xCA})
_LOSSY_FRAMES = _PROGRESSIVE_FRAMES | {0xC0, 0xC1, 0xC9}
_WITHOUT_LENGTH = frozenset({0x01, *range(0xD0, 0xDA)})
_EXIF, _SCAN = 0xE1, 0xDA
# Complaints of libjpeg about files that cameras and phones write, and that hold the whole picture.
_HARMLESS = re.compile("extraneous bytes|Invalid SOS parameters")
_LARGEST_KEPT_BUFFER = 64 << 20


@dataclass(frozen=True, slots=True)
class Jpeg:
    data: Encoded
    size: tuple[int, int]
    """Height and width as stored."""
    channels: int
    orientation: Orientation
    is_ordinary: bool
    """Whether `whole` can decode it: 8 bits, lossy, a usual sampling, and no oddity in the header."""
    is_progressive: bool
    scan_offset: int

    def part(self, box: Box, shrink: int = 1, *, borrow: bool = False) -> Pixels:
        """`box.cut(self.whole(shrink))`, with as little decoding as it takes.

        Damage must raise whichever part is wanted, so the rest of the file is passed over only once it has
        decoded to its end.
        """
        libjpeg = pillows_libjpeg()
        if libjpeg is None or self.channels == 4:
            return box.cut(self.whole(shrink, borrow=borrow))
        is_unchecked = not self.data.known_sound
        # Chroma is interpolated from the next columns; a progressive file may be smoothed over two blocks.
        margin = 4 + (64 if self.is_progressive else 0)
        region = libjpeg.region(self.data, box, shrink, margin, is_unchecked, _borrowed if borrow else _fresh)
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
        height, width = (-(-side // shrink) for side in self.size)
        options: dict[str, Any] = {"min_height": height, "min_width": width} if shrink > 1 else {}
        options["buffer"] = _borrowed(height * width * 3) if borrow else None
        try:
            pixels: Pixels = simplejpeg.decode_jpeg(self.data, "RGB", strict=True, **options)
        except ValueError as complaint:
            if not _HARMLESS.search(str(complaint)):
                raise _damaged(self.data, complaint) from None
            self.require_end_marker()  # libjpeg reports only its first complaint
            try:
                pixels = simplejpeg.decode_jpeg(self.data, "RGB", strict=False, **options)
            except ValueError as error:
                raise _damaged(self.data, error) from None
        self.data.note_sound()
        return pixels

    def require_end_marker(self) -> None:
        if self.data.find(b"\xff\xd9", self.scan_offset) < 0:
            raise _damaged(self.data, "it has no end marker")


def read_header(data: Encoded) -> Jpeg:
    frame, orientation, position = None, None, 2
    while marker := _MARKER.search(data, position):
        kind, position = marker[0][1], marker.end()
        if kind == _SCAN:
            break
        if kind in _WITHOUT_LENGTH:
            continue
        end = position + int.from_bytes(data[position : position + 2], "big")
        if kind in _FRAMES and frame is None:
            frame = kind, position + 2
        elif kind == _EXIF and orientation is None and data.startswith(b"Exif\0\0", position + 2):
            orientation = from_exif(data[position + 2 : end])
        position = end
    if marker is None or frame is None or frame[1] + 6 > len(data):
        raise _damaged(data, "its header is incomplete")
    kind, at = frame
    size = int.from_bytes(data[at + 1 : at + 3], "big"), int.from_bytes(data[at + 3 : at + 5], "big")
    check_size(data, *size)
    is_ordinary = kind in _LOSSY_FRAMES and data[at] == 8 and _turbo_accepts_header(data, size)
    orientation = orientation if orientation and data.exif_orientation else UPRIGHT
    return Jpeg(data, size, data[at + 5], orientation, is_ordinary, kind in _PROGRESSIVE_FRAMES, position)


def check_size(data: Encoded, height: int, width: int) -> None:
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


def _damaged(data: Encoded, cause: object) -> DataError:
    return DataError(f"{data.name}: truncated or damaged JPEG: {cause}")


def _fresh(size: int) -> Pixels:
    return np.empty(size, np.uint8)


def _borrowed(size: int) -> Pixels:
    """Memory that this thread has used before: fresh pages would cost a tenth of the decoding."""
    if size > _LARGEST_KEPT_BUFFER:
        return _fresh(size)
    if len(_scratch.buffer) < size:
        _scratch.buffer = _fresh(size)
    return _scratch.buffer


class _Scratch(threading.local):
    buffer: Pixels = np.empty(0, np.uint8)


_scratch = _Scratch()
