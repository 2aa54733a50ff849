"""Random erasing: rectangles of the picture are overwritten."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from batchwell.augment import arguments
from batchwell.augment.arguments import between
from batchwell.augment.cpu.erasures import erase_tensor
from batchwell.augment.plan import Erase, Plan, Size
from batchwell.augment.step import Ending, Step
from batchwell.base.scope import rng
from batchwell.images.pixels import Box

_ATTEMPTS = 10
_MODES = ("const", "rand", "pixel")


class RandomErasing(Step):
    """With probability `p`, overwrites a rectangle. `scale` bounds its share, `ratio` its height / width.

    After `Normalize`, `value` is a normalized value or one for each channel; before it, a level or a colour.
    `mode` is timm's: "const" writes `value`, "rand" one colour from the normal distribution, and "pixel" such
    a colour for each pixel, as `value="random"` does. `count` rectangles, a number or (fewest, most), share
    the area. The input is never changed, whatever `inplace` says.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0.0,
        inplace: bool = False,
        *,
        mode: str | None = None,
        count: int | Sequence[int] = 1,
    ) -> None:
        arguments.check_inplace(inplace)
        self.p = arguments.checked_probability(p)
        self.scale = arguments.checked_bounds("scale", scale, 0, 1)
        self.ratio = arguments.positive_bounds("ratio", ratio)
        self.value, self.mode = _value_and_mode(value, mode)
        self.count = arguments.checked_size(count, "count")
        if self.count[0] > self.count[1]:
            raise ValueError(f"count must be a number or (fewest, most), not {count!r}")

    def _apply(self, image: Any, ending: Ending) -> Any:
        if isinstance(image, torch.Tensor):
            return self._erased_tensor(image)
        if not isinstance(image, Plan):
            image = Plan.of(image)
        return self._extend(image)

    def _extend(self, plan: Plan) -> Plan:
        output = plan.output
        if output is None or output.dtype is torch.uint8:
            self._require_levels()
        if output is not None:
            erasures = (*output.erasures, *self._draw(plan.size, len(output.scale)))
            return plan.ending_in(output._replace(erasures=erasures))
        for erase in self._draw(plan.size, plan.channels):
            plan = plan.then(erase)
        return plan

    def _keeps_tensors(self) -> bool:
        return True

    def _erased_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """For one that no plan stands behind, as from torchvision's `ToTensor`."""
        if tensor.ndim != 3:
            raise TypeError(
                f"RandomErasing takes one picture, channels x height x width, not {tuple(tensor.shape)}. "
                "For batches of tensors, use augment.Batched."
            )
        if not tensor.is_floating_point():
            self._require_levels()
        channels, height, width = tensor.shape
        result = tensor.clone()
        for erase in self._draw((height, width), channels):
            erase_tensor(result, erase)
        return result

    def _require_levels(self) -> None:
        if self.mode != "const" or not all(value in range(256) for value in self.value):
            raise ValueError(
                f"{self!r} got uint8 pixels, which hold only integers from 0 to 255; put it after Normalize"
            )

    def _draw(self, size: Size, channels: int) -> Iterator[Erase]:
        values = arguments.for_each_channel("value", self.value, channels)
        generator = rng()
        if generator.random() >= self.p:
            return
        count = int(generator.integers(*self.count, endpoint=True))
        for _ in range(count):
            box = self._draw_box(generator, size, count)
            if box is None:
                continue
            if self.mode == "pixel":
                yield Erase(box, values, noise_seed=int(generator.integers(1 << 32)))
            elif self.mode == "rand":
                yield Erase(box, tuple(generator.standard_normal(channels).tolist()))
            else:
                yield Erase(box, values)

    def _draw_box(self, generator: np.random.Generator, size: Size, count: int) -> Box | None:
        """None if no attempt fits, or if the one that does holds no pixel."""
        full_height, full_width = size
        flattest, tallest = self.ratio
        down, across, *draws = generator.random(2 + 2 * _ATTEMPTS).tolist()
        for area_draw, ratio_draw in zip(draws[::2], draws[1::2], strict=True):
            area = full_height * full_width * between(self.scale, area_draw) / count
            ratio = flattest * (tallest / flattest) ** ratio_draw
            height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if height >= full_height or width >= full_width:
                continue
            if height == 0 or width == 0:
                return None
            top, left = int(down * (full_height - height + 1)), int(across * (full_width - width + 1))
            return Box(top, left, height, width)
        return None


def _value_and_mode(value: float | Sequence[float] | str, mode: str | None) -> tuple[tuple[float, ...], str]:
    """torchvision asks for noise with `value`, and timm with `mode`."""
    if isinstance(value, str):
        if value != "random" or mode not in (None, "pixel"):
            raise ValueError(f'value must be numbers, or "random" without a mode, not {value!r}')
        return (0.0,), "pixel"
    mode = mode or "const"
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
    values = np.asarray(value, float).ravel()
    if not values.size or not np.isfinite(values).all():
        raise ValueError(f"value must be a finite number, or one for each channel, not {value!r}")
    if mode != "const" and values.any():
        raise ValueError(f"mode={mode!r} draws its own values; leave value out")
    return tuple(values.tolist()), mode
