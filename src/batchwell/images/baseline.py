"""Whether a file is a whole JPEG of the plainest kind, judged by its structure and without decoding it.

A GPU's JPEG engines take only that kind, and give no error for one that is cut short.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from batchwell.libraries.compiled import compiled, helper, numba, read_only

_FRAME, _HUFFMAN, _FIRST_RESTART, _END, _SCAN = 0xC0, 0xC4, 0xD0, 0xD9, 0xDA
_QUANTIZERS, _RESTART_INTERVAL, _FIRST_APPLICATION, _ADOBE, _COMMENT = 0xDB, 0xDD, 0xE0, 0xEE, 0xFE
_BLOCK = 256  # bytes that are searched at once


def is_whole_baseline(data: bytes) -> bool:
    """8-bit YCbCr at 4:4:4, 4:2:2 or 4:2:0 in one scan, with its tables, restart markers and end marker.

    Bytes that were changed or lost between two markers cannot be seen, except for a long run of zeros.
    """
    return bool(_is_whole_baseline(np.frombuffer(data, np.uint8)))


@helper
def _word(data: Any, at: int) -> Any:
    return np.intp(data[at]) << 8 | np.intp(data[at + 1])


@helper
def _units_in_frame(frame: Any) -> Any:
    """How many units of blocks the picture has, or 0 for another kind of frame."""
    if len(frame) != 15 or frame[0] != 8 or frame[5] != 3:
        return 0
    if frame[6] > 1 or frame[9] != frame[6] + 1 or frame[12] != frame[6] + 2:  # other numbers can mean RGB
        return 0
    luma = frame[7]
    if not (luma == 0x11 or luma == 0x21 or luma == 0x22) or frame[10] != 0x11 or frame[13] != 0x11:
        return 0
    unit_width, unit_height = 8 * np.intp(luma >> 4), 8 * np.intp(luma & 15)
    return -(-_word(frame, 1) // unit_height) * -(-_word(frame, 3) // unit_width)


@helper
def _quantizers_in(segment: Any) -> Any:
    """A bit for each table that is defined, or -1 for any that baseline does not allow."""
    if len(segment) % 65:
        return -1
    defined = 0
    for at in range(0, len(segment), 65):
        if segment[at] > 3:
            return -1
        defined |= 1 << int(np.intp(segment[at]))
    return defined


@helper
def _huffman_bit(is_ac: Any, number: Any) -> Any:
    return 1 << (2 * np.intp(is_ac) + np.intp(number))


@helper
def _huffman_tables_in(segment: Any) -> Any:
    """A `_huffman_bit` for each table that is defined, or -1 for any that baseline does not allow."""
    defined, at = 0, 0
    while at + 17 <= len(segment):
        is_ac, number = segment[at] >> 4, segment[at] & 15
        if is_ac > 1 or number > 1:
            return -1
        defined |= _huffman_bit(is_ac, number)
        at += 17 + int(np.intp(segment[at + 1 : at + 17].sum()))
    return defined if at == len(segment) else -1


@helper
def _scan_fits_frame(scan: Any, frame: Any, quantizers: int, huffman_tables: int) -> bool:
    if len(scan) != 10 or scan[0] != 3 or scan[7] != 0 or scan[8] != 63 or scan[9] != 0:
        return False
    for component in range(3):
        dc, ac = scan[2 + 2 * component] >> 4, scan[2 + 2 * component] & 15
        quantizer = np.intp(frame[8 + 3 * component])
        if scan[1 + 2 * component] != frame[6 + 3 * component] or dc > 1 or ac > 1 or quantizer > 3:
            return False
        needed = _huffman_bit(0, dc) | _huffman_bit(1, ac)
        if huffman_tables & needed != needed or not quantizers >> quantizer & 1:
            return False
    return True


@helper
def _scan_is_whole(coded: Any, restarts: int) -> bool:
    """Whether the markers in the coded data are just the restarts, in order, and then the end."""
    seen = 0
    for start in range(0, len(coded) - 1, _BLOCK):
        block = coded[start : start + _BLOCK + 1]
        any_marker, any_bit = False, False
        for at in range(len(block) - 1):  # with no early exit, this becomes vector instructions
            any_marker |= (block[at] == 0xFF) & (block[at + 1] != 0)
            any_bit |= block[at] != 0
        if not any_bit:  # as a damaged disk or download leaves them; a decoder has to judge this file
            return False
        for at in range(len(block) - 1 if any_marker else 0):
            kind = block[at + 1]
            if block[at] == 0xFF and kind != 0:
                if kind != _FIRST_RESTART + seen % 8:
                    return bool(kind == _END and seen == restarts)
                seen += 1
    return False


@compiled(numba.boolean(read_only(numba.uint8, 1)))
def _is_whole_baseline(data: Any) -> bool:
    frame = data[:0]
    units = quantizers = huffman_tables = interval = 0
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF:
        kind, end = data[at + 1], at + 2 + _word(data, at + 2)
        if end < at + 4 or end > len(data):
            return False
        segment = data[at + 4 : end]
        if kind == _SCAN:
            if not units or quantizers < 0 or huffman_tables < 0:
                return False
            if not _scan_fits_frame(segment, frame, quantizers, huffman_tables):
                return False
            return bool(_scan_is_whole(data[end:], (units - 1) // interval if interval else 0))
        if kind == _FRAME and not len(frame):
            frame, units = segment, _units_in_frame(segment)
        elif kind == _QUANTIZERS:
            quantizers |= _quantizers_in(segment)
        elif kind == _HUFFMAN:
            huffman_tables |= _huffman_tables_in(segment)
        elif kind == _RESTART_INTERVAL and len(segment) == 2:
            interval = _word(segment, 0)
        elif kind == _ADOBE:
            if len(segment) < 12 or segment[11] != 1:  # 1 says that the colours are YCbCr
                return False
        elif kind != _COMMENT and not _FIRST_APPLICATION <= kind < _FIRST_APPLICATION + 16:
            return False
        at = end
    return False
