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
from batchwell.augment.normalize import Normalize, scale_and_offset
from batchwell.augment.rand_augment import Choice, RandAugment
from batchwell.augment.step import is_ours
from batchwell.base.scope import rng


class Batched:
    """Runs `steps` on a uint8 batch with torch operations, on whichever device holds it.

    Each image gets its own draws. The batch may be a tensor, or lists, tuples and dicts around tensors:
    every uint8 tensor with four axes is taken for images, or only those under `field`, a key or a position.
    Images are images x height x width x channels, as collated arrays are, unless `channels_first`.
    """

    def __init__(
        self, steps: Iterable[Any] | Any, field: str | int | None = None, *, channels_first: bool = False
    ) -> None:
        self.steps = _flattened([steps] if callable(steps) else steps)
        self.field = field
        self.channels_first = channels_first
        if any(isinstance(step, Normalize) for step in self.steps[:-1]):
            raise ValueError("Normalize must be the last step: the others work on uint8")

    def __call__(self, batch: Any) -> Any:
        generator = rng()
        found: list[Tensor] = []

        def transformed(images: Tensor) -> Tensor:
            found.append(images)
            return self._run(images, generator)

        if self.field is None:
            batch = _map_images(batch, transformed)
        else:
            batch = _replaced(batch, {self.field: _map_images(batch[self.field], transformed)})
        if not found:
            raise TypeError(
                "Batched found no uint8 tensor with four axes; leave Normalize out of the dataset"
            )
        if (
            self.field is None
            and len({images.shape[1 if self.channels_first else 3] for images in found}) > 1
        ):
            raise ValueError("the batch holds several kinds of image, such as masks; choose one with field=")
        return batch

    def __repr__(self) -> str:
        return f"Batched({self.steps!r})"

    def _run(self, images: Tensor, generator: np.random.Generator) -> Tensor:
        shape = tuple(images.shape)
        images = images if self.channels_first else images.permute(0, 3, 1, 2)
        if images.shape[1] > 4:
            raise ValueError(f"a batch of shape {shape} needs channels_first={not self.channels_first}")
        random_steps = [step for step in self.steps if not isinstance(step, Normalize)]
        # On the CPU and image by image: the draws are those of the per-sample forms, on every device.
        draws = [[step._draw(generator) for step in random_steps] for _ in range(len(images))]
        images = images.clone(memory_format=torch.contiguous_format)
        for position, step in enumerate(random_steps):
            run = _flip if isinstance(step, RandomHorizontalFlip) else _rand_augment
            images = run(step, images, [image_draws[position] for image_draws in draws])
        if len(random_steps) < len(self.steps):
            last = self.steps[-1]
            scale, offset = _to_device(scale_and_offset(last.mean, last.std, images.shape[1]), images)
            return torch.mul(images, scale).add_(offset)
        return images if self.channels_first else images.permute(0, 2, 3, 1).contiguous()


def _flip(step: Any, images: Tensor, flipped: list[bool]) -> Tensor:
    return torch.where(_to_device(np.array(flipped, bool), images).view(-1, 1, 1, 1), images.flip(3), images)


def _rand_augment(step: Any, images: Tensor, draws: list[list[Choice]]) -> Tensor:
    """Each round sorts the images by their operation, so that an operation runs once on all that drew it."""
    fill = step._fill_for(images.shape[1])
    for choices in zip(*draws, strict=True):
        groups: dict[Choice, list[int]] = {}
        for row, choice in enumerate(choices):
            groups.setdefault(choice, []).append(row)
        order = _to_device(np.concatenate(list(groups.values())).astype(np.int64), images)
        parts = images[order].split([len(rows) for rows in groups.values()])
        images[order] = torch.cat(
            [step._operate(part, choice, fill) for part, choice in zip(parts, groups, strict=True)]
        )
    return images


def _to_device(values: Any, like: Tensor) -> Tensor:
    tensor = torch.from_numpy(values)
    # A copy from unpinned memory would wait for all the work that is queued on the GPU.
    return tensor.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else tensor.to(like.device)


def _flattened(steps: Iterable[Any]) -> list[Any]:
    flat: list[Any] = []
    for step in steps:
        if not is_ours(step) or not isinstance(
            step, Compose | RandomHorizontalFlip | RandAugment | Normalize
        ):
            raise TypeError(
                f"{step!r} has no batched form; RandomHorizontalFlip, RandAugment and Normalize do"
            )
        flat += _flattened(step.steps) if isinstance(step, Compose) else [step]
    return flat


def _map_images(batch: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(batch, Tensor):
        return function(batch) if batch.ndim == 4 and batch.dtype == torch.uint8 else batch
    if isinstance(batch, Mapping):
        return _replaced(batch, {key: _map_images(part, function) for key, part in batch.items()})
    if isinstance(batch, list | tuple):
        return _replaced(batch, {key: _map_images(part, function) for key, part in enumerate(batch)})
    return batch


def _replaced(container: Any, parts: dict[Any, Any]) -> Any:
    result = list(container) if isinstance(container, tuple) else copy.copy(container)
    for key, part in parts.items():
        result[key] = part
    return getattr(type(container), "_make", tuple)(result) if isinstance(container, tuple) else result
