"""Whether a file is a whole JPEG of the plainest kind, judged by its structure and without decoding it.

A GPU's JPEG engines take only that kind, and give no error for one that is cut short.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from batchwell.libraries.compiled import compiled, helper, numba, read_only

# The byte after 0xFF that tells a marker's kind.
_FRAME = 0xC0  # of a baseline picture; other codings have other markers
_HUFFMAN = 0xC4
_FIRST_RESTART = 0xD0  # of eight, which take turns
_END = 0xD9
_SCAN = 0xDA
_QUANTIZERS = 0xDB
_RESTART_INTERVAL = 0xDD
_FIRST_APPLICATION = 0xE0
_ADOBE = 0xEE
_LAST_APPLICATION = 0xEF
_COMMENT = 0xFE

_ADOBE_YCBCR = 1
_NOT_BASELINE = -1  # in the place of a set of tables. It has every bit, so `|` keeps it
_BLOCK = 256  # bytes that are searched at once


def is_whole_baseline(data: bytes) -> bool:
    """8-bit YCbCr at 4:4:4, 4:2:2 or 4:2:0 in one scan, with its tables, restart markers and end marker.

    Bytes that were changed or lost between two markers cannot be seen, except for a long run of zeros.
    """
    return bool(_is_whole_baseline(np.frombuffer(data, np.uint8)))


@helper
def _byte(data: Any, at: int) -> Any:
    """As a signed integer: Numba makes a float of a variable that is now signed and now unsigned."""
    return np.intp(data[at])


@helper
def _halves(data: Any, at: int) -> Any:
    """The two numbers of four bits in a byte."""
    return _byte(data, at) >> 4, _byte(data, at) & 15


@helper
def _word(data: Any, at: int) -> Any:
    """Two bytes, the higher one first."""
    return 256 * _byte(data, at) + _byte(data, at + 1)


@helper
def _component(frame: Any, number: int) -> Any:
    """Its identifier, how many blocks across and down it has in a unit, and the number of its quantizer."""
    at = 6 + 3 * number
    return _byte(frame, at), _halves(frame, at + 1), _byte(frame, at + 2)


@helper
def _units_in_frame(frame: Any) -> Any:
    """How many units of blocks the picture has, or 0 for another kind of frame."""
    if len(frame) != 15:
        return 0
    bits, height, width, components = frame[0], _word(frame, 1), _word(frame, 3), frame[5]
    if bits != 8 or components != 3:
        return 0
    first_identifier, luma_blocks, _ = _component(frame, 0)
    if first_identifier > 1:  # identifiers other than 0, 1, 2 or 1, 2, 3 can mean RGB
        return 0
    if luma_blocks not in ((1, 1), (2, 1), (2, 2)):  # 4:4:4, 4:2:2 and 4:2:0
        return 0
    for chroma in range(1, 3):
        identifier, blocks, _ = _component(frame, chroma)
        if identifier != first_identifier + chroma or blocks != (1, 1):
            return 0
    across, down = luma_blocks
    return math.ceil(width / (8 * across)) * math.ceil(height / (8 * down))


@helper
def _quantizers_in(segment: Any) -> Any:
    """A bit for each table that is defined, or `_NOT_BASELINE`. A table is its number and 64 bytes."""
    if len(segment) % 65:
        return _NOT_BASELINE
    defined = 0
    for at in range(0, len(segment), 65):
        number = _byte(segment, at)
        if number > 3:
            return _NOT_BASELINE
        defined |= 1 << number
    return defined


@helper
def _huffman_bit(is_ac: int, number: int) -> int:
    return 1 << (2 * is_ac + number)


@helper
def _huffman_tables_in(segment: Any) -> Any:
    """A `_huffman_bit` for each table that is defined, or `_NOT_BASELINE`.

    A table is a byte that names it, how many codes it has of each of 16 lengths, and a byte for each code.
    """
    defined, at = 0, 0
    while at + 17 <= len(segment):
        is_ac, number = _halves(segment, at)
        if is_ac > 1 or number > 1:
            return _NOT_BASELINE
        defined |= _huffman_bit(is_ac, number)
        codes = 0
        for length in range(1, 17):
            codes += _byte(segment, at + length)
        at += 17 + codes
    if at != len(segment):
        return _NOT_BASELINE
    return defined


@helper
def _scan_fits_frame(scan: Any, frame: Any, quantizers: int, huffman_tables: int) -> bool:
    """Whether the scan holds all of all three components, and uses only tables that are defined."""
    if len(scan) != 10 or scan[0] != 3:
        return False
    first_coefficient, last_coefficient, bits_left_out = scan[7], scan[8], scan[9]
    if first_coefficient != 0 or last_coefficient != 63 or bits_left_out != 0:
        return False
    for number in range(3):
        identifier, _, quantizer = _component(frame, number)
        if scan[1 + 2 * number] != identifier:
            return False
        if quantizer > 3 or not quantizers & (1 << quantizer):
            return False
        dc_table, ac_table = _halves(scan, 2 + 2 * number)
        if dc_table > 1 or not huffman_tables & _huffman_bit(0, dc_table):
            return False
        if ac_table > 1 or not huffman_tables & _huffman_bit(1, ac_table):
            return False
    return True


@helper
def _scan_is_whole(coded: Any, restarts: int) -> bool:
    """Whether the markers in the coded data are just the restarts, in order, and then the end."""
    seen = 0
    for start in range(0, len(coded) - 1, _BLOCK):
        block = coded[start : start + _BLOCK + 1]  # one more, for a marker that begins at its last byte
        any_marker, any_bit = False, False
        for at in range(len(block) - 1):  # with no early exit, this becomes vector instructions
            any_marker |= (block[at] == 0xFF) & (block[at + 1] != 0)  # 0xFF 0x00 stands for a plain 0xFF
            any_bit |= block[at] != 0
        if not any_bit:  # as a damaged disk or download leaves them; a decoder has to judge this file
            return False
        if not any_marker:
            continue
        for at in range(len(block) - 1):
            kind = block[at + 1]
            if block[at] == 0xFF and kind != 0:
                if kind != _FIRST_RESTART + seen % 8:
                    return bool(kind == _END and seen == restarts)
                seen += 1
    return False


@compiled(numba.boolean(read_only(numba.uint8, 1)))
def _is_whole_baseline(data: Any) -> bool:
    """Walks the segments up to the scan. Each is 0xFF, its kind, a length that counts itself, and content."""
    frame = data[:0]
    units = quantizers = huffman_tables = restart_interval = 0
    at = 2  # after the start marker
    while at + 4 <= len(data) and data[at] == 0xFF:
        kind = data[at + 1]
        end = at + 2 + _word(data, at + 2)
        if end < at + 4 or end > len(data):
            return False
        segment = data[at + 4 : end]
        if kind == _SCAN:
            if not units or quantizers == _NOT_BASELINE or huffman_tables == _NOT_BASELINE:
                return False
            if not _scan_fits_frame(segment, frame, quantizers, huffman_tables):
                return False
            restarts = 0
            if restart_interval:
                restarts = (units - 1) // restart_interval  # none follows the last unit
            return bool(_scan_is_whole(data[end:], restarts))
        if kind == _FRAME and not len(frame):
            frame, units = segment, _units_in_frame(segment)
        elif kind == _QUANTIZERS:
            quantizers |= _quantizers_in(segment)
        elif kind == _HUFFMAN:
            huffman_tables |= _huffman_tables_in(segment)
        elif kind == _RESTART_INTERVAL and len(segment) == 2:
            restart_interval = _word(segment, 0)
        elif kind == _ADOBE:
            if len(segment) < 12 or segment[11] != _ADOBE_YCBCR:
                return False
        elif kind != _COMMENT and not _FIRST_APPLICATION <= kind <= _LAST_APPLICATION:
            return False
        at = end
    return False
