"""From a finished job to the batch that the loop gets: the choice of a stage, and `batch_transform`."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset

from batchwell.base.offload import Offload, PictureCounts
from batchwell.base.scope import WHOLE_BATCH, BatchScope, derive_seed
from batchwell.base.wrappers import unwrap
from batchwell.device import cuda
from batchwell.device.cuda_stage import CudaStage
from batchwell.device.stage import PinningStage, PlainStage, Stage
from batchwell.libraries import generators, torch_private
from batchwell.loader.settings import Settings


def choose_offload(settings: Settings) -> Offload | None:
    """How `augment`'s pictures are finished on the GPU, or None where they are made on the CPU."""
    if settings.options.transform_on == "cpu":
        return None
    is_required = settings.options.transform_on == "gpu"
    device = None if settings.options.device is None else torch.device(settings.options.device)
    if device is None or not cuda.is_cuda(device):
        if is_required:
            raise ValueError(
                f'transform_on="gpu" needs device="cuda", not device={settings.options.device!r}'
            )
        return None
    try:
        module = importlib.import_module("batchwell.augment.gpu.offload")
    except ModuleNotFoundError:
        if is_required:
            raise
        return None  # without the libraries of `augment`, the dataset has no pipeline
    # A batch of a stream cannot be made again, as it must be when the engines fail on one of its files.
    uses_engines = not isinstance(settings.dataset, IterableDataset)
    if uses_engines:
        device = cuda.with_index(device)
        with cuda.context_of(device):
            uses_engines = module.has_engines(device)
    offload: Offload = module.GpuOffload(is_required, uses_engines)
    return offload


def choose_stage(settings: Settings, offload: Offload | None) -> Stage:
    """What takes batches to their device, or pins them."""
    has_workers = settings.num_workers > 0
    if settings.options.device is None:
        pins = settings.pin_memory and torch_private.can_pin()
        return PinningStage() if pins and has_workers else PlainStage(None, pins)
    device = torch.device(settings.options.device)
    if cuda.is_cuda(device):
        return CudaStage(device, offload, has_workers)
    return PlainStage(device, pins=False)


def notice_if_nothing_was_deferred(dataset: Any, pictures: PictureCounts) -> str | None:
    """No error, since later batches may hold pictures where the first had none."""
    if pictures.gpu or pictures.mixed:
        return None
    transform = getattr(unwrap(dataset)[1], "transform", None)
    culprit = "" if transform is None else f" The dataset's transform is {transform!r}."
    return (
        'transform_on="gpu" had no effect on the first batch, which holds no result of a pipeline from '
        f"batchwell.augment. Only those run on the GPU.{culprit}"
    )


def transformed(
    batch: Any,
    transform: Callable[[Any], Any],
    is_seeded: bool,
    key: tuple[int, ...],
    positions: Sequence[int],
) -> Any:
    """`transform(batch)`, with draws that depend on the batch's place alone."""
    key = (*key, derive_seed("batch_transform"))
    with contextlib.ExitStack() as scopes:
        if is_seeded:
            scopes.enter_context(generators.generators_put_back())
            generators.seed_generators(derive_seed(*key, *positions[:1]))
        scopes.enter_context(BatchScope(key, positions, [WHOLE_BATCH]))
        return transform(batch)
