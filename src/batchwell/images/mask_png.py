"""The usual mask, a PNG of one 8-bit channel, in a fraction of Pillow's time. All else is left to Pillow."""

from __future__ import annotations

import struct
import zlib
from typing import Any

import numpy as np

from batchwell.images import png
from batchwell.images.pixels import Pixels
from batchwell.libraries.compiled import compiled, helper, numba, read_only
from batchwell.libraries.extras import require
from batchwell.storage.encoded import Encoded

deflate = require("deflate", "images")  # six times as fast as zlib on long runs of one value

_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_HEADER = struct.Struct(">16xII5s")
_CHECKSUM = struct.Struct(">I")
# Depth, colour type, compression, filter method and interlacing.
_GREY_OR_PALETTE = (bytes([8, 0, 0, 0, 0]), bytes([8, 3, 0, 0, 0]))
# These neither change the values nor hold an orientation, as EXIF and text may.
_PASSED_OVER = frozenset(b"PLTE tRNS pHYs gAMA cHRM sRGB iCCP bKGD tIME sBIT".split())
_NONE, _LEFT, _UP, _AVERAGE, _PAETH = range(5)


def plain_png_values(data: Encoded) -> Pixels | None:
    """Height x width. None for any other kind of file, and for a damaged one."""
    if not data.startswith(_START) or len(data) < _HEADER.size:
        return None
    width, height, kind = _HEADER.unpack_from(data)
    if kind not in _GREY_OR_PALETTE or not 0 < height * width <= data.max_pixels:
        return None
    size = height * (1 + width)  # each row starts with the number of its filter
    try:
        rows = deflate.zlib_decompress(_compressed_rows(data), size)
    except (deflate.DeflateError, struct.error):
        return None
    if len(rows) != size:
        return None
    values = np.zeros((1 + height, width), np.uint8)  # the filters take the row above the first for black
    if not _unfilter(np.frombuffer(rows, np.uint8).reshape(height, 1 + width), values):
        return None
    return values[1:]


def _compressed_rows(data: bytes) -> bytes:
    """Empty if a chunk is unknown, missing or has a wrong checksum. One cut short raises struct.error."""
    content = memoryview(data)
    pieces: list[memoryview] = []
    for number, (kind, start, stop) in enumerate(png.chunks(data)):
        kind_and_content = content[start - len(kind) : stop]
        if _CHECKSUM.unpack_from(content, stop)[0] != zlib.crc32(kind_and_content):
            return b""
        if kind == b"IEND":
            return b"".join(pieces)
        if kind == b"IDAT":
            pieces.append(content[start:stop])
        elif number > 0 and kind not in _PASSED_OVER:  # the first chunk is the header
            return b""
    return b""


@helper
def _paeth(left: Any, up: Any, corner: Any) -> Any:
    """Of the three neighbours, the nearest to left + up - corner."""
    from_left, from_up, from_corner = abs(up - corner), abs(left - corner), abs(left + up - 2 * corner)
    if from_left <= from_up and from_left <= from_corner:
        return left
    if from_up <= from_corner:
        return up
    return corner


@compiled(numba.boolean(read_only(numba.uint8, 2), numba.uint8[:, ::1]))
def _unfilter(rows: Any, values: Any) -> bool:
    """Fills `values` from its second row on. False if a filter is unknown."""
    width = values.shape[1]
    for y in range(len(rows)):
        kind, source, above, target = rows[y, 0], rows[y, 1:], values[y], values[y + 1]
        left = corner = np.intp(0)
        if kind == _NONE:
            for x in range(width):
                target[x] = source[x]
        elif kind == _UP:
            for x in range(width):
                target[x] = source[x] + above[x]
        elif kind == _LEFT:
            for x in range(width):
                target[x] = left = (np.intp(source[x]) + left) & 255
        elif kind == _AVERAGE:
            for x in range(width):
                target[x] = left = (np.intp(source[x]) + (left + np.intp(above[x])) // 2) & 255
        elif kind == _PAETH:
            for x in range(width):
                up = np.intp(above[x])
                if up != corner:  # or else it is `left`, as it is nearly everywhere in a mask
                    left = _paeth(left, up, corner)
                target[x] = left = (np.intp(source[x]) + left) & 255
                corner = up
        else:
            return False
    return True
