"""Running a program on a device, with Triton's kernels where they work and torch's operations elsewhere."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from batchwell.augment.gpu import torch_kernels
from batchwell.augment.gpu.form import Form
from batchwell.augment.gpu.program import Program, Round
from batchwell.augment.gpu.translation import translate
from batchwell.augment.plan import Plan, Recolour
from batchwell.base.errors import warn

Kernels = Callable[[Round, torch.Tensor, list[Form], list[torch.Tensor]], None]
"""`triton_kernels.run` or `torch_kernels.run`."""


def run_round(
    program: Program, round_: Round, arena: torch.Tensor, tensors: list[torch.Tensor], kernels: Kernels
) -> None:
    """Queue all of a round but the decoding of its regions, on the current stream."""
    pixels = program.pixels[round_.pixels]
    if isinstance(pixels, np.ndarray):
        pixels = torch.from_numpy(pixels)
    if len(pixels):
        arena[round_.arena_bytes - len(pixels) : round_.arena_bytes].copy_(pixels, non_blocking=True)
    kernels(round_, arena, program.forms, tensors)


def run_without_engines(program: Program, device: torch.device, kernels: Kernels) -> list[torch.Tensor]:
    """The tensors of a program that has no files."""
    tensors = [form.empty(device) for form in program.forms]
    arena = torch.empty(program.arena_bytes, dtype=torch.uint8, device=device)
    for round_ in program.rounds:
        run_round(program, round_, arena, tensors, kernels)
    return tensors


@functools.cache
def kernels_for(device: torch.device) -> Kernels:
    """The fastest that work on `device`."""
    if device.type != "cuda":
        return torch_kernels.run
    try:
        return tried_triton(device)
    except torch.cuda.OutOfMemoryError:
        raise  # memory may be free next time, and chance must not decide which kernels run
    except Exception as error:  # it may be missing, lack a C compiler or Python's headers, or this GPU
        warn(
            f"Triton cannot run here, so pictures are transformed by torch's slower operations: {error!r}. "
            "It needs a C compiler and Python's headers at its first launch."
        )
        return torch_kernels.run


def tried_triton(device: torch.device) -> Kernels:
    """Triton's kernels, after those that every pipeline needs have run once."""
    module: Any = importlib.import_module("batchwell.augment.gpu.triton_kernels")
    plan = Plan.of(np.zeros((1, 1, 3), np.uint8)).then(Recolour("brightness", 0, 0))
    run_without_engines(translate([Form.of(plan)], [[plan]], np.empty), device, module.run)
    kernels: Kernels = module.run
    return kernels
