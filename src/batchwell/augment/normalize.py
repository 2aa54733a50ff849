"""uint8 pixels to the float tensor that a model takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchwell.augment.picture import as_picture, pixels_of, planes_of
from batchwell.augment.step import Empty, Step
from batchwell.images.orientation import Pixels


class Normalize(Step):
    """uint8 height x width x channels in; out, `(pixel / 255 - mean) / std` as a channels-first tensor."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        self.mean = tuple(np.asarray(mean, float).ravel().tolist())
        self.std = tuple(np.asarray(std, float).ravel().tolist())
        lengths = {len(self.mean), len(self.std)} - {1}
        if len(lengths) > 1 or 0 in lengths:
            raise ValueError("mean and std must each be one number, or one per channel")
        if not np.isfinite(self.mean + self.std).all() or min(self.std) <= 0:
            raise ValueError(f"mean must be finite and std above 0, not {mean!r} and {std!r}")
        if max(self.mean) > 1:
            raise ValueError(f"mean and std are on the 0..1 scale; divide {mean!r} and {std!r} by 255")

    def _apply(self, image: Any, empty: Empty) -> torch.Tensor:
        planes = planes_of(pixels_of(as_picture(image), borrow=True))
        scale, offset = self._scale_and_offset(len(planes))
        result = empty((len(scale), *planes.shape[1:]), np.float32)
        for plane, source, factor, shift in zip(
            result, np.broadcast_to(planes, result.shape), scale, offset, strict=True
        ):
            plane[...] = source  # plane by plane, so that the next two passes run in the cache
            plane *= factor
            plane += shift
        return torch.from_numpy(result)

    def _ends_in_tensors(self) -> bool:
        return True

    def _scale_and_offset(self, channels: int) -> tuple[Pixels, Pixels]:
        """One of each per output channel. A grey image is repeated to as many channels as `mean` has."""
        given = max(len(self.mean), len(self.std))
        if given != channels and 1 not in (given, channels):
            raise ValueError(f"the image has {channels} channels, but mean and std are for {given}")
        std = np.full(max(given, channels), self.std)
        return (1 / (255 * std)).astype(np.float32), (-np.array(self.mean) / std).astype(np.float32)
