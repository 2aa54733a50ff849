"""`cpu.colours` in torch operations, for uint8 images x channels x height x width on any device.

Nothing here reads a value back from the device, which would make the training process wait for it.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from batchwell.augment.cpu.adjustments import GREY_WEIGHTS, HUE_STRETCH
from batchwell.augment.cpu.colours import hue_sixths, kept_bits_mask


def _color(images: Tensor, amount: float, rounding: float) -> Tensor:
    return _blend(images, _grey(images), amount, rounding)


def _hue(images: Tensor, turns: float, rounding: float) -> Tensor:
    values = images.float()
    red, green, blue = values.unbind(1)
    high = values.amax(1)
    span = high - values.amin(1)
    hue = torch.where(high == green, blue - red + 2 * span, red - green + 4 * span)
    hue = _wrapped(torch.where(high == red, green - blue, hue) + hue_sixths(turns) * span, span)
    levels = []
    for sixths in (5, 3, 1):
        place = _wrapped(hue + sixths * span, span)
        levels.append(high - torch.minimum(place, 4 * span - place).clamp_(min=0).minimum(span))
    return _to_bytes(torch.stack(levels, 1).mul_(HUE_STRETCH))


def _wrapped(hue: Tensor, span: Tensor) -> Tensor:
    return torch.where(hue >= 6 * span, hue - 6 * span, hue)


def _contrast(images: Tensor, amount: float, rounding: float) -> Tensor:
    return _blend(images, _grey(images).mean((2, 3), keepdim=True), amount, rounding)


def _sharpen(images: Tensor, amount: float, rounding: float) -> Tensor:
    centre = images.short()
    smooth = _sum_of_three(_sum_of_three(centre, 2), 3) + 4 * centre
    return _to_bytes((13 * centre - smooth).float().mul_(amount / 13).add_(images).add_(rounding))


def _sum_of_three(values: Tensor, axis: int) -> Tensor:
    length = values.shape[axis]
    before, after = values.narrow(axis, min(1, length - 1), 1), values.narrow(axis, max(length - 2, 0), 1)
    padded = torch.cat([before, values, after], axis)
    return padded.narrow(axis, 0, length) + values + padded.narrow(axis, 2, length)


def _sharpen_inside(images: Tensor, amount: float, rounding: float) -> Tensor:
    result = images.clone()
    result[..., 1:-1, 1:-1] = _sharpen(images, amount, rounding)[..., 1:-1, 1:-1]
    return result


def _solarize(images: Tensor, threshold: float, rounding: float) -> Tensor:
    return torch.where(images >= math.ceil(threshold), ~images, images)


def _auto_contrast(images: Tensor, amount: float, rounding: float) -> Tensor:
    low = images.amin((2, 3), keepdim=True)
    span = images.amax((2, 3), keepdim=True) - low
    stretched = (images - low).float().mul_(255).div_(span.clamp(min=1)).add_(rounding)
    return torch.where(span > 0, _to_bytes(stretched), images)


def _equalize(
    table_for: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
) -> Callable[[Tensor, float, float], Tensor]:
    def equalize(images: Tensor, amount: float, rounding: float) -> Tensor:
        levels = images.flatten(2).long()
        counts = levels.new_zeros((*levels.shape[:2], 256))
        counts.scatter_add_(2, levels, levels.new_ones(()).expand_as(levels))
        numerators, divisor = table_for(counts, levels)
        table = (numerators // divisor.clamp(min=1)).clamp_(0, 255).to(torch.uint8)
        return torch.where(divisor[..., None] > 0, table.gather(2, levels).view(images.shape), images)

    return equalize


def _pillow_table(counts: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    step = (levels.shape[2] - counts.gather(2, levels.amax(2, keepdim=True))) // 255
    return counts.cumsum(2) - counts + step // 2, step


def _opencv_table(counts: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    darkest = counts.gather(2, levels.amin(2, keepdim=True))
    others = levels.shape[2] - darkest
    return (counts.cumsum(2) - darkest) * 255 + others // 2, others


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images.float()
    red, green, blue = (
        plane.float() * weight for plane, weight in zip(images.split(1, 1), GREY_WEIGHTS, strict=True)
    )
    return red + green + blue  # type: ignore[no-any-return]


def _blend(images: Tensor, other: Tensor | float, amount: float, rounding: float) -> Tensor:
    return _to_bytes(images.float().mul_(1 + amount).add_(rounding - amount * other))


def _to_bytes(values: Tensor) -> Tensor:
    return values.clamp_(0, 255).to(torch.uint8)


KERNELS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "brightness": lambda images, amount, rounding: _blend(images, 0.0, amount, rounding),
    "color": _color,
    "hue": _hue,
    "contrast": _contrast,
    "sharpen": _sharpen,
    "sharpen_inside": _sharpen_inside,
    "posterize": lambda images, bits, rounding: images & kept_bits_mask(bits),
    "solarize": _solarize,
    "solarize_add": lambda images, levels, rounding: torch.where(images < 128, images + int(levels), images),
    "auto_contrast": _auto_contrast,
    "equalize_as_pillow": _equalize(_pillow_table),
    "equalize_as_opencv": _equalize(_opencv_table),
}
