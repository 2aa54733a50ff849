"""Decoding one rectangle of a JPEG, with the libjpeg-turbo that Pillow has loaded.

No Python package offers `jpeg_crop_scanline` and `jpeg_skip_scanlines`, which spare the pixels beside and
above the rectangle everything but their entropy decoding.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
import threading
from collections.abc import Callable
from ctypes import c_char, c_double, c_int, c_long, c_uint, c_void_p
from typing import Any, NamedTuple

import numpy as np

from batchwell.images.pixels import Box, Pixels
from batchwell.libraries.extras import require

_OLDEST_TURBO = (2, 1, 4)  # earlier ones have faults in skipping and cropping
_FUNCTIONS = (
    "std_error", "CreateDecompress", "mem_src", "read_header", "start_decompress", "crop_scanline",
    "skip_scanlines", "read_scanlines", "finish_decompress", "destroy_decompress",
)  # fmt: skip
_MARGIN = 4  # columns decoded on each side of a rectangle, because chroma is interpolated from them
_RGB = 2
_DECODER_BYTES = 2048  # about three times what any version's structure takes


class Region(NamedTuple):
    """A decoded rectangle."""

    pixels: Pixels
    complaints: int
    """How often libjpeg met damage that it could decode past."""


class Libjpeg:
    """The addresses of the library's functions, and a decoder for each thread."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.calls = importlib.import_module("batchwell.images.libjpeg_calls")
        self.functions: dict[str, Any] = {
            name: ctypes.cast(getattr(library, f"jpeg_{name}"), c_void_p).value for name in _FUNCTIONS
        }
        self._decoders = threading.local()

    def region(
        self, data: bytes, box: Box, shrink: int, to_end: bool, empty: Callable[[int], Pixels]
    ) -> Region | None:
        """`box` of the picture at 1/`shrink` of its size, in RGB, or None after an error.

        With `to_end`, the rest of the file is checked. `empty(size)` gives the bytes to decode into.
        """
        try:
            decoder = self._decoders.own
        except AttributeError:
            decoder = self._decoders.own = _Decoder(self)
        try:
            decoder.start(data, shrink)
            return Region(decoder.read(box, to_end, empty), decoder.errors.num_warnings)
        except _Failed:
            return None
        finally:
            decoder.call("destroy_decompress")  # or the next file could borrow this one's tables


@functools.cache
def pillows_libjpeg() -> Libjpeg | None:
    """None where Pillow has another JPEG library, or hides it."""
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return None
    version = require("PIL.features", "images").version("libjpeg_turbo") or "0"
    if tuple(int(part) for part in version.split(".")[:3] if part.isdigit()) < _OLDEST_TURBO:
        return None
    # A library's handle also finds the functions of those that it is linked to.
    library = ctypes.CDLL(importlib.import_module("PIL._imaging").__file__)
    if not all(hasattr(library, f"jpeg_{name}") for name in _FUNCTIONS):
        return None
    return Libjpeg(library)


class _Failed(Exception):
    """libjpeg gave up on a file."""


class _Errors(ctypes.Structure):
    """`jpeg_error_mgr`."""

    _fields_ = (
        ("error_exit", c_void_p),
        ("emit_message", c_void_p),
        ("output_message", c_void_p),
        ("_other_methods", c_void_p * 2),
        ("msg_code", c_int),
        ("msg_parm", c_int * 20),
        ("trace_level", c_int),
        ("num_warnings", c_long),
        ("_message_tables", c_void_p * 4),
    )


class _State(ctypes.Structure):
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


class _Decoder:
    """One thread's structures."""

    def __init__(self, libjpeg: Libjpeg) -> None:
        self._calls, self._functions = libjpeg.calls, libjpeg.functions
        self._memory = (c_char * (self._calls.JUMP_BUFFER_BYTES + _DECODER_BYTES))()
        self._state = _State.from_buffer(self._memory, self._calls.JUMP_BUFFER_BYTES)
        self._address = ctypes.addressof(self._state)
        self._columns = (c_uint * 2)()  # the first that is wanted, and how many
        self.errors = _Errors()
        self._state.err = ctypes.addressof(self.errors)
        ctypes.CFUNCTYPE(c_void_p, c_void_p)(self._functions["std_error"])(self._state.err)
        self.errors.error_exit = self._calls.jump_back.address
        self.errors.output_message = self._calls.stay_silent.address
        # libjpeg insists on its own version and structure size, and names each when it refuses a wrong one.
        self._version = self._refusal(0, 0)
        self._size = self._refusal(self._version, 0)
        if not ctypes.sizeof(_State) < self._size <= _DECODER_BYTES:
            raise RuntimeError(
                f"libjpeg {self._version} has a decoder of an unknown size, {self._size} bytes"
            )

    def call(self, name: str, second: int = 0, third: int = 0) -> None:
        """`jpeg_<name>(decoder, second, third)`."""
        if self._calls.call(self._functions[name], self._address, second, third) == self._calls.FAILED:
            raise _Failed

    def start(self, data: bytes, shrink: int) -> None:
        """Read the header, and choose RGB at 1/`shrink` of the size."""
        self.call("CreateDecompress", self._version, self._size)
        self.errors.num_warnings = 0
        address = c_void_p.from_buffer(ctypes.c_char_p(data)).value
        self.call("mem_src", address or 0, len(data))
        self.call("read_header", 1)
        self._state.out_color_space = _RGB
        self._state.scale_num, self._state.scale_denom = 1, shrink
        self.call("start_decompress")

    def read(self, box: Box, to_end: bool, empty: Callable[[int], Pixels]) -> Pixels:
        """Decode `box`, after `start`."""
        state, columns = self._state, self._columns
        right, bottom = box.left + box.width, box.top + box.height
        if right > state.output_width or bottom > state.output_height or state.output_components != 3:
            raise _Failed
        columns[0] = max(box.left - _MARGIN, 0)
        columns[1] = min(right + _MARGIN, state.output_width) - columns[0]
        self.call("crop_scanline", ctypes.addressof(columns), ctypes.addressof(columns) + 4)  # widens them
        row_bytes = 3 * state.output_width
        size = row_bytes * (box.height + 1)  # a spare row takes the picture's last, which is only checked
        pixels = empty(size)[:size].reshape(-1, state.output_width, 3)
        start = pixels.__array_interface__["data"][0]
        rows = np.arange(start, start + size, row_bytes)  # the address of each
        self.call("skip_scanlines", box.top)
        self._read_rows(rows[:-1])
        if to_end:
            if bottom < state.output_height:  # skipping the very last row would skip the decoding too
                self.call("skip_scanlines", state.output_height - bottom - 1)
                self._read_rows(rows[-1:])
            self.call("finish_decompress")
        return pixels[:-1, box.left - columns[0] : right - columns[0]]

    def _read_rows(self, rows: Pixels) -> None:
        function, pointers = self._functions["read_scanlines"], rows.__array_interface__["data"][0]
        if self._calls.call_for_all_rows(function, self._address, pointers, len(rows)) != len(rows):
            raise _Failed

    def _refusal(self, version: int, size: int) -> int:
        """The value that libjpeg says it expected, in the place of the first wrong one."""
        self._calls.call(self._functions["CreateDecompress"], self._address, version, size)
        return int(self.errors.msg_parm[0])
