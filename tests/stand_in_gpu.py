"""Stand-ins for CUDA and nvJPEG, so that all of batchwell above `device/cuda.py` runs without a GPU.

They keep the rules that the real ones are known to have, and note where batchwell breaks one.
"""

import contextlib
import ctypes
import functools
import io
import itertools
import os
import threading

import numpy as np
import pytest
import torch
from PIL import Image

from batchwell.augment.gpu import execution, nvjpeg, offload, torch_kernels
from batchwell.augment.gpu.nvjpeg import Status
from batchwell.device import cuda

needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
FAILS_THE_CALL, FAILS_TO_PARSE, IS_UNSUPPORTED = b"fails the call", b"fails to parse", b"is unsupported"
"""As a JPEG's comment, these make the stand-in engines fail on it."""


class RealGpu:
    device = "cuda"
    mean_error = 2.5
    """In grey levels, for one picture from the engines: they round and spread colour unlike libjpeg."""

    @property
    def has_engines(self):
        device = cuda.with_index(torch.device("cuda"))
        with cuda.context_of(device):
            return offload.has_engines(device)


class StandInGpu:
    device = "cpu:0"
    mean_error = 0.05

    def __init__(self, monkeypatch):
        self.has_engines = True
        self.allows_pinning = True
        self.pinned = {}  # address to size
        self.registrations = 0
        self.handed_over = set()  # ids
        self.broken_rules = []
        self.streams = {}
        self.running = threading.local()
        self.engines = Engines(self)
        self.kernels = interpreted_kernels(monkeypatch) or torch_kernels.run
        calls = {
            "is_available": lambda: True,
            "is_cuda": lambda device: device == torch.device(self.device),
            "with_index": lambda device: device,
            "adopt": lambda device: None,
            "side_stream": lambda device, number: self.streams.setdefault(number, Stream(self, number)),
            "hand_over": lambda tensor: self.handed_over.add(id(tensor)),
            "register": self._register,
            "unregister": lambda device, address: self.pinned.pop(address),
        }
        for name, function in calls.items():
            monkeypatch.setattr(cuda, name, function)
        monkeypatch.setattr(nvjpeg, "library", lambda: self.engines.functions)
        monkeypatch.setattr(offload, "has_engines", offload.has_engines.__wrapped__)
        monkeypatch.setattr(execution, "kernels_for", lambda device: self._run_kernels)

    def is_pinned(self, address):
        return any(start <= address < start + size for start, size in self.pinned.copy().items())

    def require(self, holds, rule):
        if not holds:
            self.broken_rules.append(rule)

    def _register(self, device, address, size):
        self.require(not self.is_pinned(address), "memory is registered once")
        self.registrations += 1
        if self.allows_pinning:
            self.pinned[address] = size
        return self.allows_pinning

    def _run_kernels(self, *arguments):
        if stream := getattr(self.running, "stream", None):
            stream.is_busy = True
        self.kernels(*arguments)


def interpreted_kernels(monkeypatch):
    """The real kernels in Triton's interpreter, or None where they are compiled or Triton is missing."""
    if os.environ["TRITON_INTERPRET"] != "1":
        return None
    try:
        from batchwell.augment.gpu import triton_kernels
    except ModuleNotFoundError:
        return None
    monkeypatch.setattr(triton_kernels, "BLOCK", 1 << 13)  # the interpreter's cost is for each block
    shorten_interpreted_calls()
    return triton_kernels.run


@functools.cache
def shorten_interpreted_calls():
    """The interpreter swaps its builtins in at a launch, and again at each call within. Once is enough."""
    from triton.runtime.interpreter import InterpretedFunction

    swap_and_call = InterpretedFunction.__call__

    def call(function, *arguments, **options):
        if function.fn.__module__.startswith("batchwell."):  # Triton's own functions use other builtins
            return function.rewrite()(*arguments, **options)
        return swap_and_call(function, *arguments, **options)

    if hasattr(InterpretedFunction, "rewrite"):
        InterpretedFunction.__call__ = call


class Stream:
    """A copy from pinned memory happens as late as CUDA allows: when the host waits for it."""

    def __init__(self, gpu, number):
        self.gpu, self.device, self.handle = gpu, torch.device(gpu.device), 1000 + number
        self.is_busy = False
        self.copies = []

    @contextlib.contextmanager
    def current(self):
        outer, self.gpu.running.stream = getattr(self.gpu.running, "stream", None), self
        try:
            yield
        finally:
            self.gpu.running.stream = outer

    def copy(self, tensor):
        self.gpu.require(self.gpu.running.stream is self, "a copy is queued on the side stream")
        if not self.gpu.is_pinned(tensor.data_ptr()):
            return tensor.clone()
        # By address, so that this does not keep the slot from being used again.
        memory = (ctypes.c_char * tensor.untyped_storage().nbytes()).from_address(tensor.data_ptr())
        source = torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())
        self.copies.append((target := torch.zeros_like(tensor), source))
        return target

    def wait(self):
        self.gpu.running.has_context = True
        while self.copies:
            target, source = self.copies.pop()
            self.gpu.require(self.gpu.is_pinned(source.data_ptr()), "memory stays pinned during a copy")
            target.copy_(source)
        self.is_busy = False


class Engines:
    """nvJPEG's functions behind real C prototypes, with Pillow as the decoder. It pads what is cut short."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.objects = {}  # by handle: a region, a batch size or a file
        self.decoded = []  # (height, width) of each region
        self.calls = 0
        self._handles = itertools.count(1)
        self.functions = {
            name: ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(functools.partial(self._call, name))
            for name, arguments in nvjpeg.PROTOTYPES.items()
        }

    def _call(self, name, *arguments):
        name = name.removeprefix("nvjpeg")
        try:
            self.gpu.require(getattr(self.gpu.running, "stream", None), f"{name}: its GPU is selected")
            self.gpu.require(getattr(self.gpu.running, "has_context", False), "the thread has a context")
            if name.endswith("Destroy"):
                del self.objects[arguments[0]]
                return Status.SUCCESS
            if name == "CreateEx" and not self.gpu.has_engines:
                return Status.ARCH_MISMATCH
            if "Create" in name and not hasattr(self, name):
                arguments[-1][0] = handle = next(self._handles)
                self.objects[handle] = None
                return Status.SUCCESS
            return getattr(self, name)(*arguments) or Status.SUCCESS
        except Exception as error:  # ctypes would only print it
            self.gpu.require(False, f"{name}: {error!r}")
            return Status.INTERNAL_ERROR

    def JpegStreamParseHeader(self, handle, data, length, header):
        """As up to nvJPEG 13.2, a header stays spoilt once it has failed."""
        if FAILS_TO_PARSE not in (self.objects[header] or b""):
            self.objects[header] = ctypes.string_at(data, length)
        return Status.BAD_JPEG if FAILS_TO_PARSE in self.objects[header] else None

    def DecodeParamsSetOutputFormat(self, parameters, output_format):
        assert output_format == 5

    def DecodeParamsSetROI(self, parameters, offset_x, offset_y, roi_width, roi_height):
        self.objects[parameters] = offset_x, offset_y, offset_x + roi_width, offset_y + roi_height

    def DecodeBatchedSupportedEx(self, handle, header, parameters, is_supported):
        is_supported[0] = int(IS_UNSUPPORTED in self.objects[header])

    def DecodeBatchedInitialize(self, handle, state, batch_size, max_cpu_threads, output_format):
        self.objects[state] = batch_size

    def DecodeBatchedEx(self, handle, state, data, lengths, destinations, parameters, stream):
        self.calls += 1
        self.gpu.require(not self.gpu.streams[stream - 1000].is_busy, "the arena's readers have ended")
        count = self.objects[state]
        data, lengths, parameters = (
            (ctypes.c_size_t * count).from_address(each) for each in (data, lengths, parameters)
        )
        files = list(map(ctypes.string_at, data, lengths))
        if any(FAILS_THE_CALL in file for file in files):
            self.objects[state] = None
            return Status.EXECUTION_FAILED
        for number, file in enumerate(files):
            assert IS_UNSUPPORTED not in file
            image = (ctypes.c_size_t * 8).from_address(destinations + 64 * number)
            self._write(file, self.objects[parameters[number]], image[0], image[4])
        return None

    def _write(self, file, box, address, pitch):
        image = Image.open(io.BytesIO(file + b"\xff\xd9"))
        assert image.mode == "RGB" and "progressive" not in image.info
        assert min(box) >= 0 and box[2] <= image.width and box[3] <= image.height
        pixels = np.asarray(image.crop(box))
        self.decoded.append(pixels.shape[:2])
        ctypes.memset(address - 1024, 77, pitch * len(pixels) + 2048)  # whether real ones spill is not known
        for number, row in enumerate(pixels):
            ctypes.memmove(address + number * pitch, row.tobytes(), row.nbytes)
