"""Every format but ordinary JPEG, through Pillow, with what Pillow gets wrong for training put right."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchwell.base.errors import DataError
from batchwell.images import png
from batchwell.images.jpeg import check_size
from batchwell.images.orientation import (
    ORIENTATION_TAG,
    UPRIGHT,
    Orientation,
    from_jpeg_segments,
    from_metadata,
    tag_in_exif,
)
from batchwell.images.pixels import Pixels
from batchwell.libraries.extras import require
from batchwell.storage.encoded import Encoded

Image = require("PIL.Image", "images")
ImageFile = require("PIL.ImageFile", "images")

Image.init()
# Not all that Pillow knows: its EPS reader, for one, runs another program on the data.
_WANTED = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_FORMATS = [name for name in _WANTED if name in Image.OPEN]
_BITS_TAG, _PHOTOMETRIC_TAG, _PLANAR_TAG, _SAMPLE_FORMAT_TAG, _XMP_TAG = 258, 262, 284, 339, 700
_SWAPPED = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_settings_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # a worker forked while another thread decodes would inherit it held
    os.register_at_fork(
        before=_settings_lock.acquire,
        after_in_parent=_settings_lock.release,
        after_in_child=_settings_lock.release,
    )


def decode_with_pillow(data: Encoded, unchanged: bool) -> tuple[Pixels, Orientation]:
    """An image as stored, and how `data` asks to have it turned. Whatever is wrong raises DataError."""
    try:
        with _our_settings(data.max_pixels):
            return _decode(data, unchanged)
    except DataError:
        raise
    except Image.UnidentifiedImageError:
        raise DataError(
            f"{data.name}: not an image in a known format, or its header is damaged; "
            f"its {len(data):,} bytes begin with {data[:16]!r}"
        ) from None
    except Image.DecompressionBombError:
        raise DataError(
            f"{data.name}: the image claims more pixels than the limit of {data.max_pixels:,}. "
            "If it is really that large, raise max_pixels."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise a dozen types on bad files
        raise DataError(f"{data.name}: truncated or damaged image: {error}") from error


def rgb_pixels(image: Any, name: str) -> Pixels:
    """A PIL image as RGB. Alpha is dropped, and 16 bits are scaled where `convert` would clip them."""
    if image.mode not in ("I", "F") and not image.mode.startswith("I;16"):
        # By way of RGBA where Pillow would otherwise warn about a palette's transparency.
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")
        if image.mode != "RGB":
            image = image.convert("RGB")
        return np.array(image)
    grey = _stored_pixels(image)
    if grey.dtype != np.uint16:
        raise DataError(
            f"{name}: its {grey.dtype} values have no agreed range to scale to RGB. "
            'Decode it with mode="unchanged".'
        )
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(_BITS_TAG, (16,))[0]
    grey = (grey >> (bits - 8)).astype(np.uint8)
    if tags.get(_PHOTOMETRIC_TAG) == 0:  # zero is white, which Pillow heeds at 8 bits only
        grey = ~grey
    return np.stack([grey] * 3, axis=2)


def _decode(data: Encoded, unchanged: bool) -> tuple[Pixels, Orientation]:
    image = _opened(data)
    check_size(data, image.height, image.width)
    if image.format == "TIFF":
        return _decode_tiff(image, data, unchanged)
    if image.format == "PNG":
        _opened(data).verify()  # loading alone checks neither the checksums nor the end
        png.require_one_header(data)
        png.require_enough_bytes(data)
    pixels = _load(image, data, unchanged)
    if not data.exif_orientation:
        return pixels, UPRIGHT
    return pixels, _orientation(image)


def _decode_tiff(image: Any, data: Encoded, unchanged: bool) -> tuple[Pixels, Orientation]:
    """Pillow turns a TIFF as it loads it, by what its release finds. That is undone first."""
    if sum(_area(*tile[1]) for tile in image.tile) < image.height * image.width:
        raise ValueError("its strips do not cover it")
    turned_by_pillow = from_metadata(image.getexif().get(ORIENTATION_TAG))
    orientation = from_metadata(image.tag_v2.get(ORIENTATION_TAG), _as_bytes(image.tag_v2.get(_XMP_TAG)))
    pixels = turned_by_pillow.stored(_load(image, data, unchanged))
    if not data.exif_orientation:
        return pixels, UPRIGHT
    return pixels, orientation


def _load(image: Any, data: Encoded, unchanged: bool) -> Pixels:
    deep_layout = _deep_colour_layout(image, data.name) if unchanged else None  # loading forgets it
    image.load()
    if image.format == "PNG":
        png.require_all_rows(data, image)
    if not unchanged:
        return rgb_pixels(image, data.name)
    if deep_layout:
        return _with_low_bytes(_stored_pixels(image), data, deep_layout)
    return _stored_pixels(image)


def _orientation(loaded: Any) -> Orientation:
    """From every place where `ImageOps.exif_transpose` looks. Its older releases look in fewer."""
    if loaded.format in ("JPEG", "MPO"):
        return from_jpeg_segments(segment for name, segment in loaded.applist if name == "APP1")
    exif = _as_bytes(loaded.info.get("exif")) or png.exif_in_text(loaded.info)
    xmp = _as_bytes(loaded.info.get("XML:com.adobe.xmp") or loaded.info.get("xmp"))
    return from_metadata(tag_in_exif(exif), xmp)


def _as_bytes(metadata: object) -> bytes:
    """Pillow gives metadata as bytes, as text or in a tuple, by the type that it was stored with."""
    if isinstance(metadata, tuple) and len(metadata) == 1:
        metadata = metadata[0]
    if isinstance(metadata, str):
        return metadata.encode("latin-1", "replace")
    if isinstance(metadata, bytes):
        return metadata
    return b""


def _opened(data: bytes) -> Any:
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _area(left: int, top: int, right: int, bottom: int) -> int:
    return (right - left) * (bottom - top)


def _stored_pixels(image: Any) -> Pixels:
    """In the type of the file. Pillow holds several kinds of integers as int32, its mode "I"."""
    if image.mode == "1":
        return np.array(image.convert("L"))
    pixels = np.array(image)
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return pixels.astype(np.uint16, copy=False)
    if image.mode == "I" and tags.get(_BITS_TAG) == (16,):
        return pixels.astype(np.int16)
    if image.mode == "I" and tags.get(_BITS_TAG) == (32,) and tags.get(_SAMPLE_FORMAT_TAG, (1,)) == (1,):
        return pixels.view(np.uint32)
    return pixels


def _deep_colour_layout(image: Any, name: str) -> str | None:
    """Pillow's name for the layout of 16-bit colour, of which it keeps only the high bytes."""
    if image.format not in ("PNG", "TIFF") or len(image.getbands()) == 1:
        return None
    arguments = image.tile[0][3]
    layout: str = arguments if isinstance(arguments, str) else arguments[0]
    tags = getattr(image, "tag_v2", {})
    if ";16" not in layout and 16 not in tags.get(_BITS_TAG, ()):
        return None
    if tags.get(_PLANAR_TAG, 1) != 1 or not re.fullmatch("(RGB[AX]?|CMYK|LA);16[BLN]", layout):
        raise DataError(
            f"{name}: 16 bits cannot be kept from a TIFF with separate planes or premultiplied alpha"
        )
    return layout


def _with_low_bytes(high: Pixels, data: bytes, layout: str) -> Pixels:
    """Decode once more, telling Pillow the opposite byte order, so that it keeps the other bytes."""
    image = _opened(data)
    if layout == "LA;16B":  # it has no opposite, but as RGBA all four bytes come through
        image.tile = [_with_layout(tile, "RGBA") for tile in image.tile]
        return np.array(image).view(">u2").astype(np.uint16)
    opposite = layout[:-1] + _SWAPPED[layout[-1]]
    image.tile = [_with_layout(tile, opposite) for tile in image.tile]
    return np.asarray(high.astype(np.uint16) << 8 | np.array(image))


def _with_layout(tile: Any, layout: str) -> Any:
    """A tile's fourth field is its layout, or a tuple that starts with it."""
    arguments = layout if isinstance(tile[3], str) else (layout, *tile[3][1:])
    if type(tile) is tuple:  # before Pillow 11
        return (*tile[:3], arguments)
    return type(tile)(*tile[:3], arguments)


@contextlib.contextmanager
def _our_settings(max_pixels: int) -> Iterator[None]:
    """Suspend process-wide settings of Pillow that would pad a truncated file or overrule our limit."""
    with _settings_lock:  # also to look at them, since another thread may have suspended them
        pads_truncated, limit = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
        if pads_truncated or (limit is not None and max_pixels > 2 * limit):
            ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = False, None
            try:
                yield
            finally:
                ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = pads_truncated, limit
            return
    yield
