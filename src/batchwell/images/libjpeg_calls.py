"""Calling libjpeg without a C compiler.

libjpeg reports an error by calling a function that must not return. So it is called from compiled code
that has set a jump point, and that function jumps back to it. No Python frame lies in between.
"""

from __future__ import annotations

import ctypes
from ctypes import c_double, c_int, c_uint, c_void_p
from typing import Any

import numpy as np

from batchwell.libraries.compiled import callback, cgutils, compiled, helper, intrinsic, ir, numba, read_only

FAILED = -1
JUMP_BUFFER_BYTES = 1024  # more than any jmp_buf. It lies right before the decoder's structure
FUNCTIONS = (
    "std_error", "CreateDecompress", "mem_src", "read_header", "start_decompress", "crop_scanline",
    "skip_scanlines", "read_scanlines", "finish_decompress", "destroy_decompress",
)  # fmt: skip
LIBRARY = np.dtype([(name, np.intp) for name in (*FUNCTIONS, "version", "decoder_bytes")], align=True)
"""The address of each function, and what `jpeg_CreateDecompress` must be told."""
_MARGIN = 4  # columns decoded on each side of a rectangle, because chroma is interpolated from them
SPARE_COLUMNS = 2 * _MARGIN + 31  # libjpeg begins with a whole unit of blocks, which is up to 32 wide
_RGB = 2
_word = numba.intp
_WORD, _INT = ir.IntType(64), ir.IntType(32)


class State(ctypes.Structure):
    """The start of `jpeg_decompress_struct`, which is the same in versions 6b, 7 and 8."""

    _fields_ = (
        ("err", c_void_p),
        ("_managers", c_void_p * 3),
        ("_phase", c_int * 2),
        ("_source", c_void_p),
        ("_stored_form", c_int * 4),
        ("out_color_space", c_int),
        ("scale_num", c_uint),
        ("scale_denom", c_uint),
        ("_gamma", c_double),
        ("_options", c_int * 12),
        ("output_width", c_uint),
        ("output_height", c_uint),
        ("_color_components", c_int),
        ("output_components", c_int),
    )


_STATE = numba.from_dtype(np.dtype(State))


@intrinsic
def _state_at(typing_context: Any, decoder: Any) -> Any:
    """The `State` at an address, to be read and changed in place."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(_STATE))

    return _STATE(_word), generate


@helper
def _address_of(array: Any) -> Any:
    return np.intp(array.ctypes.data)


@intrinsic
def _set_jump(typing_context: Any, buffer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT, [_WORD]), "_setjmp")
        function.attributes.add("returns_twice")
        return builder.call(function, arguments)

    return numba.int32(_word), generate


@intrinsic
def _call_address(typing_context: Any, function: Any, first: Any, second: Any, third: Any) -> Any:
    """All arguments travel in registers, so a function that takes fewer or narrower ones can be called."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_INT, [_WORD] * 3).as_pointer()
        return builder.call(builder.inttoptr(arguments[0], kind), arguments[1:])

    return numba.uint32(_word, _word, _word, _word), generate


_long_jump = numba.types.ExternalFunction("_longjmp", numba.void(_word, numba.int32))


@callback(numba.void(_word))
def jump_back(decoder: int) -> None:
    """libjpeg's `error_exit`: back to the jump point."""
    _long_jump(decoder - JUMP_BUFFER_BYTES, 1)


@callback(numba.void(_word))
def stay_silent(decoder: int) -> None:
    """libjpeg's `output_message`, which would print to stderr."""


@compiled(_word(_word, _word, _word, _word))
def call(function: int, decoder: int, second: int, third: int) -> Any:
    """`function(decoder, second, third)` as an unsigned int, or FAILED."""
    if _set_jump(decoder - JUMP_BUFFER_BYTES):
        return FAILED
    return _call_address(function, decoder, second, third)


@helper
def _start(library: Any, decoder: int, data: Any, shrink: int) -> None:
    """Read the header, and choose RGB at 1/`shrink` of the size."""
    _call_address(library.CreateDecompress, decoder, library.version, library.decoder_bytes)
    _call_address(library.mem_src, decoder, _address_of(data), len(data))
    _call_address(library.read_header, decoder, 1, 0)
    state = _state_at(decoder)
    state.out_color_space, state.scale_num, state.scale_denom = _RGB, 1, shrink
    _call_address(library.start_decompress, decoder, 0, 0)


@helper
def _read(library: Any, decoder: int, skipped: int, rows: Any) -> bool:
    """Pass over some rows, and decode the next to the addresses in `rows`. False if there are too few."""
    _call_address(library.skip_scanlines, decoder, skipped, 0)
    done = 0
    while done < len(rows):  # libjpeg gives a row or two at a time
        more = _call_address(library.read_scanlines, decoder, _address_of(rows) + 8 * done, len(rows) - done)
        if not more:
            return False
        done += more
    return True


@helper
def _read_box(library: Any, decoder: int, box: Any, to_end: bool, rows: Any, columns: Any) -> Any:
    """What follows `_start`. `columns` is memory for the first that is decoded, and for how many."""
    top, left, height, width = box
    state = _state_at(decoder)
    rows_below = state.output_height - top - height
    if left + width > state.output_width or rows_below < 0 or state.output_components != 3:
        return FAILED
    columns[0] = max(left - _MARGIN, 0)
    columns[1] = min(left + width + _MARGIN, state.output_width) - columns[0]
    _call_address(library.crop_scanline, decoder, _address_of(columns), _address_of(columns) + 4)
    if state.output_width > width + SPARE_COLUMNS or not _read(library, decoder, top, rows[:height]):
        return FAILED
    if to_end:
        # Skipping the very last row would skip the decoding too.
        if rows_below and not _read(library, decoder, rows_below - 1, rows[height:]):
            return FAILED
        _call_address(library.finish_decompress, decoder, 0, 0)
    return left - columns[0]


@compiled(_nrt=False)  # with no counts of references, which a jump would leave too high
def _attempt(
    library: Any, decoder: int, data: Any, box: Any, shrink: int, to_end: bool, rows: Any, columns: Any
) -> Any:
    if _set_jump(decoder - JUMP_BUFFER_BYTES):
        return FAILED
    _start(library, decoder, data, shrink)
    return _read_box(library, decoder, box, to_end, rows, columns)


@compiled(
    _word(
        read_only(numba.from_dtype(LIBRARY), 1),
        _word,
        read_only(numba.uint8, 1),
        numba.types.UniTuple(_word, 4),
        _word,
        numba.boolean,
        numba.uint8[:, :, ::1],
    )
)
def decode(library: Any, decoder: int, data: Any, box: Any, shrink: int, to_end: bool, pixels: Any) -> Any:
    """Decode `box` into `pixels`, which have one more row and `SPARE_COLUMNS` more columns.

    Returns the column of `pixels` at which the box begins, or FAILED.
    """
    rows = np.arange(len(pixels))
    for row in range(len(pixels)):
        rows[row] = _address_of(pixels[row])
    left = _attempt(library[0], decoder, data, box, shrink, to_end, rows, np.empty(2, np.uint32))
    call(library[0].destroy_decompress, decoder, 0, 0)  # or the next file could borrow this one's tables
    return left
