"""RandAugment's colour operations on one image: (uint8 channels x height x width, amount, rounding)."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from batchwell.images.orientation import Pixels
from batchwell.images.pillow_formats import Image

GREY_WEIGHTS = (0.299, 0.587, 0.114)
_LEVELS = np.arange(256, dtype=np.float32)


def kept_bits_mask(bits: float) -> int:
    return 0xFF00 >> max(round(bits), 1) & 0xFF


def _brightness(planes: Pixels, amount: float, rounding: float) -> Pixels:
    return _looked_up(planes, _blend(_LEVELS, 0.0, amount, rounding))


def _color(planes: Pixels, amount: float, rounding: float) -> Pixels:
    return _blend(planes, _grey(planes), amount, rounding) if len(planes) == 3 else planes


def _contrast(planes: Pixels, amount: float, rounding: float) -> Pixels:
    totals = planes.sum(2, np.uint64 if planes.shape[2] >> 24 else np.uint32).sum(1, np.uint64)
    mean = float(np.dot(totals, GREY_WEIGHTS if len(planes) == 3 else [1.0])) / planes[0].size
    return _looked_up(planes, _blend(_LEVELS, mean, amount, rounding))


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
    def stretched(plane: Pixels) -> Pixels:
        low, high = int(plane.min()), int(plane.max())
        if not 0 < high - low < 255:
            return plane
        return _looked_up(plane, _to_bytes((_LEVELS - low) * 255 / (high - low) + rounding))

    return np.stack([stretched(plane) for plane in planes])


def _equalize(table_for: Callable[[Pixels], Pixels | None]) -> Callable[[Pixels, float, float], Pixels]:
    def equalized(plane: Pixels) -> Pixels:
        table = table_for(np.array(Image.fromarray(plane).histogram()))
        return plane if table is None else _looked_up(plane, _to_bytes(table))

    return lambda planes, amount, rounding: np.stack([equalized(plane) for plane in planes])


def _looked_up(pixels: Pixels, table: Pixels) -> Pixels:
    # Twice as fast as np.take, which first widens every index to 64 bits.
    return np.frombuffer(bytearray(pixels.data).translate(table.data), np.uint8).reshape(pixels.shape)


def _pillow_table(counts: Pixels) -> Pixels | None:
    step = (counts.sum() - counts[counts > 0][-1]) // 255
    return (counts.cumsum() - counts + step // 2) // step if step else None


def _opencv_table(counts: Pixels) -> Pixels | None:
    darkest = counts[counts > 0][0]
    others = counts.sum() - darkest
    return ((counts.cumsum() - darkest) * 255 + others // 2) // others if others else None


def _grey(planes: Pixels) -> Pixels:
    red, green, blue = (
        plane.astype(np.float32) * weight for plane, weight in zip(planes, GREY_WEIGHTS, strict=True)
    )
    return red + green + blue  # type: ignore[no-any-return]


def _blend(planes: Pixels, other: Pixels | float, amount: float, rounding: float) -> Pixels:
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
