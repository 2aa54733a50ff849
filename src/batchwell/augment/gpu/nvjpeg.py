"""The GPU's JPEG engines, through the few functions of NVIDIA's nvJPEG that a batch of regions needs."""

from __future__ import annotations

import ctypes
import enum
import functools
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.libraries.extras import require

BACKEND_HARDWARE, OUTPUT_RGBI = 3, 5
IMAGE = np.dtype([("channel", np.uintp, 4), ("pitch", np.uintp, 4)])
"""`nvjpegImage_t`."""
_Made = POINTER(c_void_p)  # where a function puts the handle of what it has made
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
    """`nvjpegStatus_t`."""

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


_NO_FILE_IS_TO_BLAME = (Status.NOT_INITIALIZED, Status.ALLOCATOR_FAILURE, Status.ARCH_MISMATCH)


class NvjpegError(RuntimeError):
    """A function has returned a `status` other than success."""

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
    """For one thread at a time, which must have the CUDA context of the GPU in question, also to close it."""

    def __init__(self) -> None:
        self._functions = library()
        self._owned: dict[int, Any] = {}  # each handle, and the function that destroys it
        try:
            self._handle = self._create("nvjpegCreateEx", "nvjpegDestroy", BACKEND_HARDWARE, None, None, 0)
            self._state = self._create("nvjpegJpegStateCreate", "nvjpegJpegStateDestroy", self._handle)
            self._header = self._new_header()
        except BaseException:
            self.close()
            raise
        self._parameters: list[int] = []  # a handle for each region of a call
        self._batch_size = 0  # what the state is prepared for
        self._arguments: list[Any] = []  # of the last call, as nvJPEG may read them after it has returned

    def decode(self, regions: npt.NDArray[np.void], files: int, arena: int, stream: int) -> str | None:
        """Begin to decode `program.REGION`s, which count from these addresses. If any is refused, says why.

        The engines do not wait for `stream`, so nothing queued may still use the arena. Before the next call,
        and before the files change, wait for `stream`.
        """
        self._prepare_for(len(regions))
        try:
            self._set_and_check(regions, files)
            self._launch(regions, files, arena, stream)
        except NvjpegError as error:
            self._reset()
            if error.status in _NO_FILE_IS_TO_BLAME:
                raise
            return str(error)
        return None

    def close(self) -> None:
        """Free nvJPEG's handles. A second call does nothing."""
        while self._owned:
            handle, destroy = self._owned.popitem()  # the newest first
            destroy(handle)

    def _prepare_for(self, count: int) -> None:
        while len(self._parameters) < count:
            made = self._create("nvjpegDecodeParamsCreate", "nvjpegDecodeParamsDestroy", self._handle)
            self._call("nvjpegDecodeParamsSetOutputFormat", made, OUTPUT_RGBI)
            self._parameters.append(made)
        if count != self._batch_size:
            self._call("nvjpegDecodeBatchedInitialize", self._handle, self._state, count, 1, OUTPUT_RGBI)
            self._batch_size = count

    def _set_and_check(self, regions: npt.NDArray[np.void], files: int) -> None:
        """Sets each region's parameters, and raises unless the engines take it."""
        objection = c_int()  # the header calls it `is_supported`, but 0 means yes
        for parameters, region in zip(self._parameters, regions.tolist(), strict=False):
            start, length, top, left, height, width, _ = region
            self._call("nvjpegJpegStreamParseHeader", self._handle, files + start, length, self._header)
            self._call("nvjpegDecodeParamsSetROI", parameters, left, top, width, height)
            self._call("nvjpegDecodeBatchedSupportedEx", self._handle, self._header, parameters, objection)
            if objection.value:
                raise NvjpegError("nvjpegDecodeBatchedSupportedEx", Status.JPEG_NOT_SUPPORTED)

    def _launch(self, regions: npt.NDArray[np.void], files: int, arena: int, stream: int) -> None:
        addresses = (files + regions["start"]).astype(np.uintp)
        lengths = regions["length"].astype(np.uintp)
        images = np.zeros(len(regions), IMAGE)  # interleaved RGB has one plane
        images["channel"][:, 0] = arena + regions["target"]
        images["pitch"][:, 0] = 3 * regions["width"]
        parameters = np.array(self._parameters[: len(regions)], np.uintp)
        self._arguments = [addresses, lengths, images, parameters]
        pointers = [argument.ctypes.data for argument in self._arguments]
        self._call("nvjpegDecodeBatchedEx", self._handle, self._state, *pointers, stream)

    def _reset(self) -> None:
        """After a failure, so that one file does not fail those that follow it."""
        self._batch_size = 0  # the state has to be initialized again
        # Up to nvJPEG 13.2, a header that has failed to parse one file can fail on all others.
        spoilt, self._header = self._header, self._new_header()
        destroy = self._owned.pop(spoilt)
        destroy(spoilt)

    def _new_header(self) -> int:
        return self._create("nvjpegJpegStreamCreate", "nvjpegJpegStreamDestroy", self._handle)

    def _create(self, create: str, destroy: str, *arguments: Any) -> int:
        made = c_void_p()
        self._call(create, *arguments, byref(made))
        assert made.value is not None
        self._owned[made.value] = self._functions[destroy]
        return made.value

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            raise NvjpegError(name, status)
