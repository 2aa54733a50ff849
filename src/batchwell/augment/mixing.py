"""Mixup and CutMix: each picture of a batch is mixed with another, and so is its label."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchwell.base.errors import warn
from batchwell.base.scope import rng
from batchwell.transport.nested_batches import with_parts

Key = str | int


class MixUpCutMix:
    """A `batch_transform` that blends pictures (Mixup), or pastes a rectangle from one into another (CutMix).

    It takes a batch of float pictures and their labels, or the two as arguments. The labels become
    probabilities, batch x `classes`, in which each class weighs as much as its share of the pixels.

    Args:
        mixup_alpha, cutmix_alpha: of the Beta distribution of that share. 0 turns the method off.
        label_smoothing: how much of each label is spread over all classes.
        p: the probability that a batch is mixed at all.
        cutmix_p: the probability that a mixed batch gets CutMix, where both methods are on.
        fields: the keys or positions of the pictures and the labels in a batch.
    """

    def __init__(
        self,
        classes: int,
        mixup_alpha: float = 0.8,
        cutmix_alpha: float = 1.0,
        label_smoothing: float = 0.0,
        *,
        p: float = 1.0,
        cutmix_p: float = 0.5,
        fields: tuple[Key, Key] = (0, 1),
    ) -> None:
        if not hasattr(classes, "__index__") or classes < 1:
            raise ValueError(f"classes must be the number of classes, not {classes!r:.60}")
        for name, alpha in {"mixup_alpha": mixup_alpha, "cutmix_alpha": cutmix_alpha}.items():
            if not 0 <= alpha < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {alpha!r}")
        for name, share in {"label_smoothing": label_smoothing, "p": p, "cutmix_p": cutmix_p}.items():
            if not 0 <= share <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {share!r}")
        if isinstance(fields, str) or len(fields) != 2:
            raise ValueError(f"fields must be two keys, of the pictures and of the labels, not {fields!r}")
        self.classes = operator.index(classes)
        self.mixup_alpha = mixup_alpha
        self.cutmix_alpha = cutmix_alpha
        self.label_smoothing = label_smoothing
        self.p = p
        self.cutmix_p = cutmix_p
        self.fields = tuple(fields)

    def __call__(self, batch: Any, labels: Tensor | None = None) -> Any:
        if labels is not None:
            return self._mixed(batch, labels)
        mixed = self._mixed(*self._fields_of(batch))
        self._warn_of_parts_left_behind(batch, mixed[0])
        return with_parts(batch, dict(zip(self.fields, mixed, strict=True)))

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"MixUpCutMix({settings})"

    def _fields_of(self, batch: Any) -> list[Any]:
        if isinstance(batch, Mapping):
            keys = list(batch)
        elif isinstance(batch, list | tuple):
            keys = list(range(len(batch)))
        else:
            raise TypeError(f"MixUpCutMix needs a batch of pictures and labels, not a {type(batch).__name__}")
        if not all(field in keys for field in self.fields):
            raise ValueError(
                f"MixUpCutMix looks for the pictures and the labels at {self.fields}, but the batch has "
                f"{keys}. Name the two with fields=."
            )
        return [batch[field] for field in self.fields]

    def _warn_of_parts_left_behind(self, batch: Any, images: Tensor) -> None:
        parts = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
        for key, part in parts:
            has_their_size = isinstance(part, Tensor) and part.shape[1:][-2:] == images.shape[-2:]
            if has_their_size and key not in self.fields:
                warn(
                    f"MixUpCutMix does not mix batch[{key!r}], which has the pictures' size and will no "
                    "longer match them. If that is meant, call it as mix(images, labels)."
                )

    def _mixed(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        _check_images(images)
        targets = self._probabilities(labels, len(images))
        generator = rng()
        is_on = self.mixup_alpha > 0 or self.cutmix_alpha > 0
        if not is_on or generator.random() >= self.p:
            return images, targets
        if self._chooses_cutmix(generator):
            images, share = _cut_and_pasted(images, self.cutmix_alpha, generator)
        else:
            share = generator.beta(self.mixup_alpha, self.mixup_alpha)
            images = _blended(images, share)
        return images, _blended(targets, share)

    def _chooses_cutmix(self, generator: np.random.Generator) -> bool:
        if self.mixup_alpha > 0 and self.cutmix_alpha > 0:
            return generator.random() < self.cutmix_p
        return self.cutmix_alpha > 0

    def _probabilities(self, labels: Tensor, count: int) -> Tensor:
        if not isinstance(labels, Tensor):
            raise TypeError(f"MixUpCutMix needs the labels as a tensor, not a {type(labels).__name__}")
        if labels.shape == (count,) and not labels.is_floating_point():
            labels = self._one_hot(labels.long())
        elif labels.shape != (count, self.classes):
            raise ValueError(
                f"MixUpCutMix needs {count} integer labels, or {count} x {self.classes} probabilities, "
                f"not {labels.dtype} of shape {tuple(labels.shape)}"
            )
        return labels.float() * (1 - self.label_smoothing) + self.label_smoothing / self.classes

    def _one_hot(self, labels: Tensor) -> Tensor:
        # On a GPU, looking would wait for all work before it. There `scatter_` asserts the same.
        if labels.is_cpu:
            for label in labels.tolist():
                if not 0 <= label < self.classes:
                    raise ValueError(f"the batch has the label {label}, but classes is {self.classes}")
        zeros = torch.zeros(len(labels), self.classes, device=labels.device)
        return zeros.scatter_(1, labels[:, None], 1.0)


def _check_images(images: object) -> None:
    if not isinstance(images, Tensor):
        raise TypeError(f"MixUpCutMix needs the pictures as one tensor, not a {type(images).__name__}")
    if not images.is_floating_point():
        raise TypeError(f"MixUpCutMix needs float pictures, not {images.dtype}: put it after Normalize")
    if images.ndim < 4 or images.shape[-1] <= 4 < min(images.shape[-3:-1]):
        raise ValueError(f"MixUpCutMix needs batch x channels x height x width, not {tuple(images.shape)}")


def _pairs(count: int) -> list[tuple[slice, slice]]:
    """Rows, and the rows of their partners.

    Those lie half a batch away, as far as can be from the repeats of a sample, which are its neighbours.
    """
    half = count // 2
    return [
        (slice(None, count - half), slice(half, None)),
        (slice(count - half, None), slice(None, half)),
    ]


def _blended(rows: Tensor, share: float) -> Tensor:
    """Each row with this share of its partner."""
    result = torch.empty_like(rows)
    for own, partners in _pairs(len(rows)):
        torch.lerp(rows[own], rows[partners], share, out=result[own])
    return result


def _cut_and_pasted(images: Tensor, alpha: float, generator: np.random.Generator) -> tuple[Tensor, float]:
    """Each picture with a rectangle of its partner, and the share of the pixels that this really covers."""
    height, width = images.shape[-2:]
    side_share = math.sqrt(generator.beta(alpha, alpha))
    down, across = _span(height, side_share, generator), _span(width, side_share, generator)
    result = images.clone()
    for own, partners in _pairs(len(images)):
        result[own, ..., down, across] = images[partners, ..., down, across]
    area = (down.stop - down.start) * (across.stop - across.start)
    return result, area / (height * width)


def _span(length: int, share: float, generator: np.random.Generator) -> slice:
    """Its middle may be anywhere, so an edge of the picture may cut it short."""
    wanted = int(length * share)
    start = int(generator.integers(length)) - wanted // 2
    return slice(max(start, 0), min(start + wanted, length))
