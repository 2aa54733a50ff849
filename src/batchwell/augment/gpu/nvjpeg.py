"""The GPU's JPEG engines, through the few functions of NVIDIA's nvJPEG that a batch of regions needs."""

from __future__ import annotations

import ctypes
import enum
import functools
import os
import weakref
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.libraries.extras import require

BACKEND_HARDWARE, OUTPUT_RGBI = 3, 5
IMAGE = np.dtype([("channel", np.uintp, 4), ("pitch", np.uintp, 4)])
"""`nvjpegImage_t`."""
_Made = POINTER(c_void_p)
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "nvjpegCreateEx": (c_int, c_void_p, c_void_p, c_uint, _Made),
    "nvjpegDestroy": (c_void_p,),
    "nvjpegJpegStateCreate": (c_void_p, _Made),
    "nvjpegJpegStateDestroy": (c_void_p,),
    "nvjpegJpegStreamCreate": (c_void_p, _Made),
    "nvjpegJpegStreamDestroy": (c_void_p,),
    "nvjpegJpegStreamParseHeader": (c_void_p, c_void_p, c_size_t, c_void_p),
    "nvjpegDecodeParamsCreate": (c_void_p, _Made),
    "nvjpegDecodeParamsDestroy": (c_void_p,),
    "nvjpegDecodeParamsSetOutputFormat": (c_void_p, c_int),
    "nvjpegDecodeParamsSetROI": (c_void_p, c_int, c_int, c_int, c_int),
    "nvjpegDecodeBatchedSupportedEx": (c_void_p, c_void_p, c_void_p, POINTER(c_int)),
    "nvjpegDecodeBatchedInitialize": (c_void_p, c_void_p, c_int, c_int, c_int),
    "nvjpegDecodeBatchedEx": (c_void_p,) * 7,
}
"""The arguments of each function. All return a `Status`."""
# These keep the interpreter's lock: winning it back from the training loop would take longer than they do.
_FOR_EACH_PICTURE = (
    "nvjpegJpegStreamParseHeader",
    "nvjpegDecodeParamsSetROI",
    "nvjpegDecodeBatchedSupportedEx",
)


class Status(enum.IntEnum):
    SUCCESS = 0
    NOT_INITIALIZED = 1
    INVALID_PARAMETER = 2
    BAD_JPEG = 3
    JPEG_NOT_SUPPORTED = 4
    ALLOCATOR_FAILURE = 5
    EXECUTION_FAILED = 6
    ARCH_MISMATCH = 7
    INTERNAL_ERROR = 8
    IMPLEMENTATION_NOT_SUPPORTED = 9
    INCOMPLETE_BITSTREAM = 10


class NvjpegError(RuntimeError):
    def __init__(self, function: str, status: int) -> None:
        name = Status(status).name if status < len(Status) else f"status {status}"
        super().__init__(f"{function} failed with {name}")
        self.status = status


@functools.cache
def library() -> dict[str, Any]:
    """The functions of `PROTOTYPES`, by name."""
    path = require("cuda.pathfinder", "gpu").load_nvidia_dynamic_lib("nvjpeg").abs_path
    loaded = ctypes.CDLL(path)
    functions = {}
    for name, arguments in PROTOTYPES.items():
        prototype = ctypes.PYFUNCTYPE if name in _FOR_EACH_PICTURE else ctypes.CFUNCTYPE
        functions[name] = prototype(c_int, *arguments)((name, loaded))
    return functions


class Decoder:
    """For one thread at a time, which must have the CUDA context of the GPU in question."""

    def __init__(self) -> None:
        self._functions = library()
        self._owned: list[tuple[Any, c_void_p]] = []
        weakref.finalize(self, _destroy, self._owned, os.getpid()).atexit = False
        self._handle = self._create("nvjpegCreateEx", "nvjpegDestroy", BACKEND_HARDWARE, None, None, 0)
        self._state = self._create("nvjpegJpegStateCreate", "nvjpegJpegStateDestroy", self._handle)
        self._header = self._create("nvjpegJpegStreamCreate", "nvjpegJpegStreamDestroy", self._handle)
        self._parameters: list[int] = []
        self._batch_size = 0
        self._arguments: list[Any] = []

    def decode(self, regions: npt.NDArray[np.void], files: int, arena: int, stream: int) -> bool:
        """Begin to decode `program.REGION`s, which count from these addresses. False if any is refused.

        The engines do not wait for `stream`, so nothing queued may still use the arena. Before the next call,
        and before the files change, wait for `stream`.
        """
        if not self._accepts(regions, files):
            return False
        count = len(regions)
        if count != self._batch_size:
            self._call("nvjpegDecodeBatchedInitialize", self._handle, self._state, count, 1, OUTPUT_RGBI)
            self._batch_size = count
        images = np.zeros(count, IMAGE)
        images["channel"][:, 0] = arena + regions["target"]
        images["pitch"][:, 0] = 3 * regions["width"]
        addresses, lengths = (files + regions["start"]).astype(np.uintp), regions["length"].astype(np.uintp)
        self._arguments = [addresses, lengths, images, np.array(self._parameters[:count], np.uintp)]
        pointers = [argument.ctypes.data for argument in self._arguments]
        status = self._functions["nvjpegDecodeBatchedEx"](self._handle, self._state, *pointers, stream)
        if status != Status.SUCCESS:
            self._batch_size = 0  # a failed batch has to be reset
        if status == Status.ALLOCATOR_FAILURE:  # no file is to blame
            raise NvjpegError("nvjpegDecodeBatchedEx", status)
        return bool(status == Status.SUCCESS)

    def _accepts(self, regions: npt.NDArray[np.void], files: int) -> bool:
        """Sets each region's parameters, and asks whether the engines take it."""
        while len(self._parameters) < len(regions):
            made = self._create("nvjpegDecodeParamsCreate", "nvjpegDecodeParamsDestroy", self._handle)
            self._call("nvjpegDecodeParamsSetOutputFormat", made, OUTPUT_RGBI)
            self._parameters.append(made)
        parse, set_region, ask = (self._functions[name] for name in _FOR_EACH_PICTURE)
        objection = c_int()
        for parameters, region in zip(self._parameters, regions.tolist(), strict=False):
            start, length, top, left, height, width, _ = region
            if (
                parse(self._handle, files + start, length, self._header)
                or set_region(parameters, left, top, width, height)
                or ask(self._handle, self._header, parameters, objection)
                or objection.value
            ):
                return False
        return True

    def _create(self, create: str, destroy: str, *arguments: Any) -> int:
        made = c_void_p()
        self._call(create, *arguments, byref(made))
        self._owned.append((self._functions[destroy], made))
        return made.value or 0

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            raise NvjpegError(name, status)


def _destroy(owned: list[tuple[Any, c_void_p]], pid: int) -> None:
    if pid == os.getpid():  # a forked child must not call CUDA
        for destroy, made in reversed(owned):
            destroy(made)
