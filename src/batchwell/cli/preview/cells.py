"""From a sample to its cell of the grid: pictures in true colours, and a caption."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.cli.preview.pipeline import Normalization
from batchwell.cli.preview.samples import Leaf

_LABEL_KEYS = ("label", "labels", "target", "targets", "class", "y")
_CHANNEL_COUNTS = (1, 3, 4)
_STRETCHED = "Stretched values of unknown range to black and white; --mean and --std give true colours."


def is_image(value: Any) -> bool:
    """Going by type and shape alone."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "buif" or not value.size:
        return False
    if value.ndim == 2:
        return bool(min(value.shape) > 5)  # not a list of boxes
    if value.ndim == 3:
        return value.shape[0] in _CHANNEL_COUNTS or value.shape[2] in _CHANNEL_COUNTS
    return False


def as_rgb(image: npt.NDArray[Any], normalization: Normalization | None) -> tuple[npt.NDArray[np.uint8], str]:
    """uint8 RGB, and a sentence on what was done to get it, if anything was."""
    image, remark = _channels_last(image), ""
    if image.dtype != np.uint8:
        image, remark = _from_0_to_1(image, normalization)
        levels = np.nan_to_num(image).clip(0, 1) * 255
        image = levels.round().astype(np.uint8)
    return np.broadcast_to(image[..., :3], (*image.shape[:2], 3)), remark


def caption_of(leaves: list[Leaf], classes: list[Any]) -> str:
    """The sample's scalars. The label, the first unless a key says otherwise, gets its class name."""
    scalars = [leaf for leaf in leaves if _is_scalar(leaf.value)]
    if any(leaf.key == "boxes" for leaf in leaves):  # their labels are written on them
        scalars = [leaf for leaf in scalars if leaf.key != "labels"]
    if not scalars:
        return ""
    scalars.sort(key=lambda leaf: leaf.key not in _LABEL_KEYS)
    values = [np.asarray(leaf.value).item() for leaf in scalars[:3]]
    words = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in values]
    label = values[0]
    if type(label) is int and 0 <= label < len(classes):
        words[0] = f"{classes[label]} ({label})"
    return ", ".join(words)


def _channels_last(image: npt.NDArray[Any]) -> npt.NDArray[Any]:
    if image.ndim == 2:
        return image[..., None]
    looks_like_a_tensor = image.shape[0] in (1, 3) and image.dtype != np.uint8
    if looks_like_a_tensor or image.shape[2] not in _CHANNEL_COUNTS:
        return image.transpose(1, 2, 0)
    return image


def _from_0_to_1(
    image: npt.NDArray[Any], normalization: Normalization | None
) -> tuple[npt.NDArray[Any], str]:
    is_float = image.dtype.kind == "f"
    image = image.astype(np.float64)
    if is_float and normalization is not None and normalization.suits(channels=image.shape[2]):
        mean, std = np.array(normalization.mean), np.array(normalization.std)
        return image * std + mean, f"Undid mean {mean.round(4).tolist()}, std {std.round(4).tolist()}."
    finite = image[np.isfinite(image)]
    if not finite.size:
        return image, ""
    low, high = finite.min(), finite.max()
    if is_float and low >= 0 and high <= 1:
        return image, ""
    spread = high - low or 1
    return (image - low) / spread, _STRETCHED


def _is_scalar(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size == 1
    return isinstance(value, int | float | str | np.generic)
