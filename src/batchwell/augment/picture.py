"""What passes from step to step: pixels, or a part of a JPEG that has not been decoded yet."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchwell.images.decoding import open_image
from batchwell.images.jpeg import Jpeg
from batchwell.images.libjpeg import pillows_libjpeg
from batchwell.images.pillow_formats import Image, rgb_pixels
from batchwell.images.pixels import Box, Pixels, contiguous_copy
from batchwell.storage.encoded import Encoded, as_encoded, is_encoded

pillows_libjpeg()  # loads compiled code now, so that forked workers inherit it


@dataclass(frozen=True, slots=True)
class JpegPart:
    """A rectangle of a JPEG whose header has been read."""

    jpeg: Jpeg
    box: Box
    """In the upright picture."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of its pixels, once they are decoded."""
        return self.box.height, self.box.width, 3

    @property
    def stored_box(self) -> Box:
        """Where it lies in the file, which may hold the picture turned."""
        return self.jpeg.orientation.stored_box(self.box, self.jpeg.size)


Picture = Pixels | JpegPart


def as_picture(image: Any) -> Picture:
    """From anything that a step takes. Of an ordinary JPEG only the header is read."""
    if isinstance(image, JpegPart):
        return image
    if isinstance(image, Image.Image):
        name = getattr(image, "filename", "") or "the PIL image"
        return _checked(rgb_pixels(image, name))
    if not is_encoded(image):
        return _checked(image)
    if not isinstance(image, Encoded):
        image = as_encoded(image)
    opened = open_image(image)
    if isinstance(opened, Jpeg):
        height, width = opened.orientation.turned(opened.size)
        return JpegPart(opened, Box(0, 0, height, width))
    return opened


def _checked(image: object) -> Pixels:
    if not isinstance(image, np.ndarray):
        message = f"expected encoded bytes, a uint8 array or a PIL image, not {type(image).__name__}."
        if isinstance(image, torch.Tensor) and image.ndim < 4:
            message += " Leave out ToTensor, ToImage and ToDtype: augment.Normalize makes the tensor."
        if isinstance(image, torch.Tensor | list):
            message += " For batches of tensors, use augment.Batched."
        raise TypeError(message)
    if image.dtype != np.uint8:
        raise TypeError(f"expected uint8 pixels, not {image.dtype}; scale them to 0..255 in an earlier step")
    has_channels = image.ndim == 3 and image.shape[2] <= 4
    if not image.size or not (image.ndim == 2 or has_channels):
        raise ValueError(f"expected height x width, or height x width x 1 to 4 channels, not {image.shape}")
    return image


def cropped(picture: Picture, box: Box) -> Picture:
    """A part of `picture`. Nothing is decoded or copied."""
    if isinstance(picture, JpegPart):
        top, left = picture.box[:2]
        return JpegPart(picture.jpeg, Box(top + box.top, left + box.left, box.height, box.width))
    return box.cut(picture)


def pixels_of(picture: Picture, *, borrow: bool = False) -> Pixels:
    """Perhaps a view of the caller's image, so never written to. `borrow` is that of `Jpeg.whole`."""
    if not isinstance(picture, JpegPart):
        return picture
    return picture.jpeg.orientation.upright(picture.jpeg.part(picture.stored_box, borrow=borrow))


def private_pixels(picture: Picture) -> Pixels:
    """A contiguous copy that the caller may keep and change."""
    return contiguous_copy(pixels_of(picture, borrow=True))


def bytes_held(picture: Picture) -> int:
    """How much memory it keeps alive: the whole file, or the array that it is a view of."""
    if isinstance(picture, JpegPart):
        return len(picture.jpeg.data)
    if isinstance(picture.base, np.ndarray):
        return picture.base.nbytes
    return picture.nbytes


def planes_of(pixels: Pixels) -> Pixels:
    """A view as channels x height x width."""
    if pixels.ndim == 2:
        return pixels[None]
    return pixels.transpose(2, 0, 1)
