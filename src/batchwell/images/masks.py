"""Masks: their stored values, and which way up they lie on their image."""

from __future__ import annotations

import io
from typing import Any, NamedTuple

import numpy as np

from batchwell.base.errors import DataError
from batchwell.images.decoding import open_stored
from batchwell.images.jpeg import Jpeg
from batchwell.images.mask_png import plain_png_values
from batchwell.images.orientation import UPRIGHT, Orientation
from batchwell.images.pillow_formats import Image
from batchwell.images.pixels import Pixels
from batchwell.storage.encoded import Encoded

DRAWN_ON = ("stored", "upright")
"""What targets may refer to: an image's pixels as they lie in its file, or as a viewer shows them."""


class Frame(NamedTuple):
    """The image that targets belong to."""

    name: str
    size: tuple[int, int]
    """Height and width when it is upright."""
    orientation: Orientation = UPRIGHT
    """What has made it so."""


class StoredMask(NamedTuple):
    """A mask's values as they lie in its file or array."""

    name: str
    values: Pixels
    orientation: Orientation = UPRIGHT
    """Its own."""


def decoded_mask(data: Encoded) -> StoredMask:
    """A palette image gives its indices, one bit gives 0 and 1, and other depths and channels are kept."""
    values = plain_png_values(data)
    if values is not None:
        return StoredMask(data.name, values)
    opened, orientation = open_stored(data, unchanged=True)
    if isinstance(opened, Jpeg):
        return StoredMask(data.name, opened.whole(), orientation)
    if opened.ndim == 2 and opened.max() == 255 and Image.open(io.BytesIO(data)).mode == "1":
        opened = opened // 255  # as a class, 255 would mean "ignore"
    return StoredMask(data.name, opened, orientation)


def pil_mask(image: Any) -> StoredMask:
    """With the values of `decoded_mask`. As for any PIL image, its orientation is not applied."""
    values = np.array(image)
    if image.mode == "1":
        values = values.astype(np.uint8)
    return StoredMask(getattr(image, "filename", "") or "the mask", values)


def turn_for_mask(mask: StoredMask, frame: Frame, drawn_on: str | None) -> Orientation:
    """What lays the mask, whose first axes are height and width, on the upright image."""
    turns = {"stored": frame.orientation, "upright": mask.orientation}
    if drawn_on is not None:
        turns = {drawn_on: turns[drawn_on]}
    size = mask.values.shape[0], mask.values.shape[1]
    fitting = {turn for turn in turns.values() if turn.turned(size) == frame.size}
    if not fitting:
        raise _misfit(mask, frame, drawn_on)
    if len(fitting) > 1:
        raise undecided(frame, mask.name)
    return fitting.pop()


def undecided(frame: Frame, target: str) -> DataError:
    """The error for a target that fits its image both as that is stored and upright."""
    return DataError(
        f"{frame.name} and {target} differ in their EXIF orientation, and it cannot be told which way up the "
        'image was annotated. Pass drawn_on="stored" if on its pixels as Pillow and torchvision read them, '
        'or drawn_on="upright" if as a viewer shows them.'
    )


def check_drawn_on(drawn_on: str | None) -> None:
    """Raise ValueError unless it is None or in `DRAWN_ON`."""
    if drawn_on is not None and drawn_on not in DRAWN_ON:
        raise ValueError(f'drawn_on must be "stored" or "upright", not {drawn_on!r}')


def _misfit(mask: StoredMask, frame: Frame, drawn_on: str | None) -> DataError:
    height, width = mask.values.shape[:2]
    message = (
        f"{mask.name} is {width} x {height} pixels, but {frame.name} is {frame.size[1]} x {frame.size[0]}"
    )
    if frame.orientation.transposed:
        message += " once its EXIF orientation is applied"
    if drawn_on is not None and frame.orientation != mask.orientation:
        message += f", and drawn_on is {drawn_on!r}"
    return DataError(message + ". A mask must have the size of its image.")
