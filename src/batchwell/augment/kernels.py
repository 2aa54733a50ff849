"""RandAugment's colour operations on one image: (uint8 channels x height x width, amount, rounding)."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from batchwell.images.orientation import Pixels
from batchwell.images.pillow_formats import Image

GREY_WEIGHTS = (0.299, 0.587, 0.114)


def kept_bits_mask(bits: float) -> int:
    return 0xFF00 >> max(round(bits), 1) & 0xFF


def _brightness(planes: Pixels, amount: float, rounding: float) -> Pixels:
    return _blend(planes, np.float32(0), amount, rounding)


def _color(planes: Pixels, amount: float, rounding: float) -> Pixels:
    return _blend(planes, _grey(planes), amount, rounding) if len(planes) == 3 else planes


def _contrast(planes: Pixels, amount: float, rounding: float) -> Pixels:
    return _blend(planes, _grey(planes).mean(), amount, rounding)


def _sharpen(planes: Pixels, amount: float, rounding: float) -> Pixels:
    channels, height, width = planes.shape
    padded = np.empty((channels, height + 2, width + 2), np.int16)
    padded[:, 1:-1, 1:-1] = planes
    # Mirrored about the outermost pixel.
    padded[:, 0], padded[:, -1] = padded[:, min(2, height)], padded[:, -1 - min(2, height)]
    padded[..., 0], padded[..., -1] = padded[..., min(2, width)], padded[..., -1 - min(2, width)]
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    smooth = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * padded[:, 1:-1, 1:-1]
    result = (13 * padded[:, 1:-1, 1:-1] - smooth).astype(np.float32)
    result *= amount / 13
    result += planes
    result += rounding
    return _to_bytes(result)


def _sharpen_inside(planes: Pixels, amount: float, rounding: float) -> Pixels:
    result = _sharpen(planes, amount, rounding)
    result[:, [0, -1]], result[..., [0, -1]] = planes[:, [0, -1]], planes[..., [0, -1]]
    return result


def _solarize(planes: Pixels, threshold: float, rounding: float) -> Pixels:
    if threshold > 255:
        return planes
    return planes ^ -(planes >= math.ceil(threshold)).view(np.uint8)


def _auto_contrast(planes: Pixels, amount: float, rounding: float) -> Pixels:
    result = planes.copy()
    for plane in result:
        low, high = int(plane.min()), int(plane.max())
        if 0 < high - low < 255:
            plane[...] = (plane - low).astype(np.float32) * 255 / (high - low) + rounding
    return result


def _equalize(table_for: Callable[[Pixels], Pixels | None]) -> Callable[[Pixels, float, float], Pixels]:
    def equalize(planes: Pixels, amount: float, rounding: float) -> Pixels:
        result = planes.copy()
        for plane in result:
            table = table_for(np.array(Image.fromarray(plane).histogram()))
            if table is not None:
                mapped = plane.tobytes().translate(table.clip(0, 255).astype(np.uint8).tobytes())
                plane[...] = np.frombuffer(mapped, np.uint8).reshape(plane.shape)
        return result

    return equalize


def _pillow_table(counts: Pixels) -> Pixels | None:
    step = (counts.sum() - counts[counts > 0][-1]) // 255
    return (counts.cumsum() - counts + step // 2) // step if step else None


def _opencv_table(counts: Pixels) -> Pixels | None:
    darkest = counts[counts > 0][0]
    others = counts.sum() - darkest
    return ((counts.cumsum() - darkest) * 255 + others // 2) // others if others else None


def _grey(planes: Pixels) -> Pixels:
    if len(planes) == 1:
        return planes[0].astype(np.float32)  # type: ignore[no-any-return]
    red, green, blue = (
        plane.astype(np.float32) * weight for plane, weight in zip(planes, GREY_WEIGHTS, strict=True)
    )
    return red + green + blue  # type: ignore[no-any-return]


def _blend(planes: Pixels, other: Pixels | np.floating, amount: float, rounding: float) -> Pixels:
    """Away from `other` by `amount` times the distance; towards it if that is negative."""
    result = planes.astype(np.float32)
    result *= 1 + amount
    result += rounding - amount * other
    return _to_bytes(result)


def _to_bytes(values: Pixels) -> Pixels:
    return values.clip(0, 255, out=values).astype(np.uint8)


KERNELS: dict[str, Callable[[Pixels, float, float], Pixels]] = {
    "identity": lambda planes, amount, rounding: planes,
    "brightness": _brightness,
    "color": _color,
    "contrast": _contrast,
    "sharpen": _sharpen,
    "sharpen_inside": _sharpen_inside,
    "posterize": lambda planes, bits, rounding: planes & kept_bits_mask(bits),
    "solarize": _solarize,
    "auto_contrast": _auto_contrast,
    "equalize_as_pillow": _equalize(_pillow_table),
    "equalize_as_opencv": _equalize(_opencv_table),
}
