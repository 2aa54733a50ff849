"""The trainer's part: a sealed batch's files through the JPEG engines, and its tables through the kernels."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from batchwell.augment.gpu import execution, nvjpeg
from batchwell.augment.gpu.deferral import Hole, SealedBatch
from batchwell.augment.gpu.program import Program
from batchwell.base.offload import Refusal, Stream
from batchwell.transport.nested_batches import replace_within

_ARENA_STEP = 32 << 20  # it grows by these, so that batches of slightly different needs share one


class GpuFinisher:
    """Owns an arena and a decoder. It is called only when all its earlier work has ended."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._kernels = execution.kernels_for(stream.device)
        self._arena: torch.Tensor | None = None
        self._decoder: nvjpeg.Decoder | None = None

    def finish(self, batch: Any) -> tuple[Any, list[torch.Tensor]] | Refusal:
        if not isinstance(batch, SealedBatch):
            return batch, []
        program = batch.program
        arena = self._arena_of(program.arena_bytes)
        tensors = [form.empty(self._stream.device) for form in program.forms]
        refused = []
        for round_ in program.rounds:
            refused += self._decode(program, round_.regions, arena)
            if not refused:
                execution.run_round(program, round_, arena, tensors, self._kernels)
        if refused:
            return Refusal.of(refused)
        filled = replace_within(
            batch.batch, lambda item: isinstance(item, Hole), lambda hole: tensors[hole.number]
        )
        return filled, tensors

    def _arena_of(self, size: int) -> torch.Tensor:
        if self._arena is None or len(self._arena) < size:
            self._arena = None  # freed first
            size = -(-size // _ARENA_STEP) * _ARENA_STEP
            with torch.inference_mode(False):  # it outlives the mode of whoever happens to ask first
                self._arena = torch.empty(size, dtype=torch.uint8, device=self._stream.device)
        return self._arena

    def _decode(self, program: Program, regions: npt.NDArray[np.void], arena: torch.Tensor) -> list[Any]:
        """Returns the files that the engines fail on. A call fails as a whole, so halving finds them."""
        if not len(regions):
            return []
        # The engines would not wait for the arena's last readers. This also gives the thread a CUDA context.
        self._stream.wait()
        if self._decoder is None:
            self._decoder = nvjpeg.Decoder()
        if self._decoder.decode(regions, program.files.ctypes.data, arena.data_ptr(), self._stream.handle):
            return []
        if len(regions) == 1:
            start, length = regions[["start", "length"]].item()
            return [program.files[start : start + length]]
        half = len(regions) // 2
        return self._decode(program, regions[:half], arena) + self._decode(program, regions[half:], arena)
