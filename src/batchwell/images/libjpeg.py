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
from ctypes import c_char, c_int, c_long, c_void_p
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from batchwell.images.pixels import Box, Pixels
from batchwell.libraries.extras import require

_OLDEST_TURBO = (2, 1, 4)  # earlier ones have faults in skipping and cropping
_DECODER_BYTES = 2048  # about three times what any version's structure takes


class Region(NamedTuple):
    """A decoded rectangle."""

    pixels: Pixels
    complaints: int
    """How often libjpeg met damage that it could decode past."""


class Libjpeg:
    """The addresses of the library's functions, and a decoder for each thread."""

    def __init__(self, library: ctypes.CDLL, calls: ModuleType) -> None:
        self.calls = calls
        self.functions: dict[str, Any] = {
            name: ctypes.cast(getattr(library, f"jpeg_{name}"), c_void_p).value for name in calls.FUNCTIONS
        }
        self._decoders = threading.local()

    def region(
        self, data: bytes, box: Box, shrink: int, to_end: bool, empty: Callable[[int], Pixels]
    ) -> Region | None:
        """`box` of the picture at 1/`shrink` of its size, in RGB, or None after an error.

        With `to_end`, the rest of the file is checked. `empty(size)` gives the bytes to decode into.
        """
        try:
            decoder: _Decoder = self._decoders.own
        except AttributeError:
            decoder = self._decoders.own = _Decoder(self)
        return decoder.region(data, box, shrink, to_end, empty)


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
    calls = importlib.import_module("batchwell.images.libjpeg_calls")
    if not all(hasattr(library, f"jpeg_{name}") for name in calls.FUNCTIONS):
        return None
    return Libjpeg(library, calls)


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


class _Decoder:
    """One thread's structures."""

    def __init__(self, libjpeg: Libjpeg) -> None:
        calls = self._calls = libjpeg.calls
        self._memory = (c_char * (calls.JUMP_BUFFER_BYTES + _DECODER_BYTES))()
        self._address = ctypes.addressof(self._memory) + calls.JUMP_BUFFER_BYTES
        self._errors = _Errors()
        errors_address = calls.State.from_address(self._address).err = ctypes.addressof(self._errors)
        ctypes.CFUNCTYPE(c_void_p, c_void_p)(libjpeg.functions["std_error"])(errors_address)
        self._errors.error_exit = calls.jump_back.address
        self._errors.output_message = calls.stay_silent.address
        # libjpeg insists on its own version and structure size, and names each when it refuses a wrong one.
        create = libjpeg.functions["CreateDecompress"]
        version = self._refusal(create, 0, 0)
        size = self._refusal(create, version, 0)
        if not ctypes.sizeof(calls.State) < size <= _DECODER_BYTES:
            raise RuntimeError(f"libjpeg {version} has a decoder of an unknown size, {size} bytes")
        self._library = np.array([(*libjpeg.functions.values(), version, size)], calls.LIBRARY)

    def region(
        self, data: bytes, box: Box, shrink: int, to_end: bool, empty: Callable[[int], Pixels]
    ) -> Region | None:
        """As `Libjpeg.region`."""
        rows = box.height + 1  # a spare one takes the picture's last, which is only checked
        columns = box.width + self._calls.SPARE_COLUMNS
        pixels = np.ndarray((rows, columns, 3), np.uint8, empty(rows * columns * 3))
        self._errors.num_warnings = 0
        coded = np.frombuffer(data, np.uint8)
        left = self._calls.decode(self._library, self._address, coded, tuple(box), shrink, to_end, pixels)
        if left == self._calls.FAILED:
            return None
        return Region(pixels[:-1, left : left + box.width], self._errors.num_warnings)

    def _refusal(self, create: int, version: int, size: int) -> int:
        """The value that libjpeg says it expected, in the place of the first wrong one."""
        self._calls.call(create, self._address, version, size)
        return int(self._errors.msg_parm[0])
