"""The trainer's part: a sealed batch's files through the JPEG engines, and its tables through the kernels."""

from __future__ import annotations

import math
import os
import weakref
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from batchwell.augment.gpu import execution, nvjpeg
from batchwell.augment.gpu.deferral import Hole, SealedBatch
from batchwell.augment.gpu.program import Program
from batchwell.base.errors import warn
from batchwell.base.offload import Refusal, Stream
from batchwell.transport.nested_batches import replace_within

_ARENA_STEP = 32 << 20  # it grows by these, so that batches of slightly different needs share one
_TOO_MANY_FOR_CHANCE = 8  # files that are all refused


class GpuFinisher:
    """Owns an arena and a decoder. It is called only when all its earlier work has ended."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._kernels = execution.kernels_for(stream.device)
        self._arena: torch.Tensor | None = None
        self._decoder: nvjpeg.Decoder | None = None

    def finish(self, batch: Any) -> tuple[Any, list[torch.Tensor]] | Refusal:
        """As `base.offload.Finisher.finish`."""
        if not isinstance(batch, SealedBatch):
            return batch, []
        program = batch.program
        arena = self._arena_of(program.arena_bytes)
        tensors = [form.empty(self._stream.device) for form in program.forms]
        refused = []
        for round_ in program.rounds:
            refused += self._decode(program, round_.regions, arena)
            if not refused:  # otherwise go on only to find them all, as the batch will be made again
                execution.run_round(program, round_, arena, tensors, self._kernels)
        if refused:
            _warn_if_all_are_refused(program, refused)
            return Refusal.of([each.file for each in refused])
        return replace_within(batch.batch, _is_hole, lambda hole: tensors[hole.number]), tensors

    def _arena_of(self, size: int) -> torch.Tensor:
        if self._arena is None or len(self._arena) < size:
            self._arena = None  # freed first
            size = math.ceil(size / _ARENA_STEP) * _ARENA_STEP
            with torch.inference_mode(False):  # it outlives the mode of whoever happens to ask first
                self._arena = torch.empty(size, dtype=torch.uint8, device=self._stream.device)
        return self._arena

    def _decode(self, program: Program, regions: npt.NDArray[np.void], arena: torch.Tensor) -> list[_Refused]:
        """Returns the files that the engines fail on. A call fails as a whole, so halving finds them."""
        if not len(regions):
            return []
        # The engines would not wait for the arena's last readers. This also gives the thread a CUDA context.
        self._stream.wait()
        if self._decoder is None:
            self._decoder = nvjpeg.Decoder()
            weakref.finalize(self, _close, self._decoder, self._stream, os.getpid()).atexit = False
        cause = self._decoder.decode(
            regions, program.files.ctypes.data, arena.data_ptr(), self._stream.handle
        )
        if cause is None:
            return []
        if len(regions) == 1:
            start, length = regions[["start", "length"]].item()
            return [_Refused(program.files[start : start + length], cause)]
        half = len(regions) // 2
        return self._decode(program, regions[:half], arena) + self._decode(program, regions[half:], arena)


class _Refused(NamedTuple):
    """A file that the engines failed on, and what they said."""

    file: npt.NDArray[np.uint8]
    cause: str


def _close(decoder: nvjpeg.Decoder, stream: Stream, pid: int) -> None:
    """On whichever thread drops the finisher, which may have another GPU selected, or none."""
    if pid != os.getpid():
        return  # a forked child must not call CUDA
    with stream.current():
        stream.wait()  # which gives the thread the GPU's context
        decoder.close()


def _is_hole(item: Any) -> bool:
    return isinstance(item, Hole)


def _warn_if_all_are_refused(program: Program, refused: list[_Refused]) -> None:
    """The pictures will be right, but nobody would know why they come so slowly."""
    given = sum(len(round_.regions) for round_ in program.rounds)
    if len(refused) == given and given >= _TOO_MANY_FOR_CHANCE:
        warn(
            f"The GPU's JPEG engines refused every file of a batch: {refused[0].cause}. Workers make such a "
            'batch a second time, so if stats().pictures.gpu stays low, transform_on="cpu" is faster.'
        )
