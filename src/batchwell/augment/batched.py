"""Flip, RandAugment and Normalize on whole batches, for the loader's `batch_transform`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchwell.augment.compose import Compose
from batchwell.augment.geometry import RandomHorizontalFlip
from batchwell.augment.gpu import execution
from batchwell.augment.gpu.form import Form
from batchwell.augment.gpu.translation import translate_tensor
from batchwell.augment.normalize import Normalize
from batchwell.augment.plan import Plan
from batchwell.augment.rand_augment import RandAugment
from batchwell.augment.step import Step, is_ours
from batchwell.base.scope import one_generator


class Batched:
    """Runs `steps` on a uint8 batch on whichever device holds it, with the kernels of `transform_on`.

    Each image gets its own draws. The batch may be a tensor, or lists, tuples and dicts around tensors:
    every uint8 tensor with four axes is taken for images, or only those under `field`, a key or a position.
    Images are images x height x width x channels, as collated arrays are, unless `channels_first`.
    """

    def __init__(
        self, steps: Iterable[Any] | Any, field: str | int | None = None, *, channels_first: bool = False
    ) -> None:
        if callable(steps):
            steps = [steps]
        self.steps = _flattened(steps)
        self.field = field
        self.channels_first = channels_first
        if any(isinstance(step, Normalize) for step in self.steps[:-1]):
            raise ValueError("Normalize must be the last step: the others work on uint8")

    def __call__(self, batch: Any) -> Any:
        found: list[Tensor] = []

        def transformed(images: Tensor) -> Tensor:
            found.append(images)
            return self._run(images)

        with one_generator():
            if self.field is None:
                batch = _map_images(batch, transformed)
            else:
                batch = _replaced(batch, {self.field: _map_images(batch[self.field], transformed)})
        if not found:
            raise TypeError(
                "Batched found no uint8 tensor with four axes; leave Normalize out of the dataset"
            )
        channel_counts = {self._channels_of(images) for images in found}
        if self.field is None and len(channel_counts) > 1:
            raise ValueError("the batch holds several kinds of image, such as masks; choose one with field=")
        return batch

    def __repr__(self) -> str:
        return f"Batched({self.steps!r})"

    def _channels_of(self, images: Tensor) -> int:
        if self.channels_first:
            return images.shape[1]
        return images.shape[3]

    def _run(self, images: Tensor) -> Tensor:
        count, *picture_shape = images.shape
        if self.channels_first:
            channels, height, width = picture_shape
        else:
            height, width, channels = picture_shape
        if channels > 4:
            shape = tuple(images.shape)
            raise ValueError(f"a batch of shape {shape} needs channels_first={not self.channels_first}")
        blank = np.broadcast_to(np.uint8(0), (height, width, channels))  # draws depend on the shape alone
        start = Plan(blank, blank.shape)
        # On the CPU and image by image: the draws are those of the per-sample forms, on every device.
        plans = [self._drawn(start) for _ in range(count)]
        if self.steps and isinstance(self.steps[-1], Normalize):
            form = Form.of(self.steps[-1]._extend(start))._replace(batch_shape=(count,))
        else:
            is_interleaved = not self.channels_first
            form = Form((count,), tuple(picture_shape), torch.uint8, self.channels_first, is_interleaved)
        program = translate_tensor(form, plans, images, self.channels_first)
        return execution.run_without_engines(program, images.device, execution.kernels_for(images.device))[0]

    def _drawn(self, plan: Plan) -> Plan:
        for step in self.steps:
            plan = step._extend(plan)
        return plan


def _flattened(steps: Iterable[Any]) -> list[Step]:
    flat: list[Step] = []
    for step in steps:
        has_batched_form = isinstance(step, Compose | RandomHorizontalFlip | RandAugment | Normalize)
        if not has_batched_form or not is_ours(step):
            raise TypeError(
                f"{step!r} has no batched form; RandomHorizontalFlip, RandAugment and Normalize do"
            )
        if isinstance(step, Compose):
            flat += _flattened(step.steps)
        else:
            flat.append(step)
    return flat


def _map_images(batch: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(batch, Tensor) and batch.ndim == 4 and batch.dtype == torch.uint8:
        return function(batch)
    if isinstance(batch, Mapping):
        return _replaced(batch, {key: _map_images(part, function) for key, part in batch.items()})
    if isinstance(batch, list | tuple):
        return _replaced(batch, {key: _map_images(part, function) for key, part in enumerate(batch)})
    return batch


def _replaced(container: Any, parts: dict[Any, Any]) -> Any:
    """A copy of `container` with these parts, by key or position."""
    if isinstance(container, tuple):
        make = getattr(type(container), "_make", tuple)  # a named tuple keeps its type
        return make(_replaced(list(container), parts))
    result = copy.copy(container)
    for key, part in parts.items():
        result[key] = part
    return result
