"""Bytes to pixels, going by content and never by name."""

from __future__ import annotations

import os
import stat
import zlib

import numpy as np

from batchwell.base.errors import DataError
from batchwell.images import jpeg
from batchwell.images.orientation import Orientation
from batchwell.images.pillow_formats import decode_with_pillow
from batchwell.images.pixels import Pixels, contiguous_copy
from batchwell.storage.encoded import MAX_PIXELS, Encoded
from batchwell.storage.encoded import as_encoded as as_encoded
from batchwell.storage.encoded import is_encoded as is_encoded
from batchwell.storage.url import Url, as_url

MAX_FILE_BYTES = 1 << 32
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


def decode(
    data: bytes | bytearray | memoryview | np.void | Pixels | str | os.PathLike[str],
    mode: str = "RGB",
    *,
    exif_orientation: bool = True,
    max_pixels: int = MAX_PIXELS,
) -> Pixels:
    """An image's bytes, path or URL, as an upright array.

    `mode="RGB"` gives uint8, height x width x 3. `mode="unchanged"` keeps the file's channels and depth:
    grey is height x width, 16 bits stay uint16, and a palette image gives its indices.
    """
    check_options(mode, max_pixels)
    encoded = _loaded(data)
    encoded.exif_orientation, encoded.max_pixels = exif_orientation, max_pixels
    return decode_encoded(encoded, mode)


def decode_encoded(data: Encoded, mode: str) -> Pixels:
    """`decode`, for bytes that carry its other options."""
    image = open_image(data, unchanged=mode == "unchanged")
    if isinstance(image, jpeg.Jpeg):
        image = image.orientation.upright(image.whole())
    if image.flags.c_contiguous and min(image.strides) > 0:  # NumPy calls one mirrored row contiguous
        return image
    return contiguous_copy(image)


def open_image(data: Encoded, unchanged: bool = False) -> jpeg.Jpeg | Pixels:
    """An ordinary JPEG with only its header read, or anything else decoded."""
    image, orientation = open_stored(data, unchanged)
    if isinstance(image, jpeg.Jpeg):
        return image
    return orientation.upright(image)


def open_stored(data: Encoded, unchanged: bool = False) -> tuple[jpeg.Jpeg | Pixels, Orientation]:
    """As `open_image`, but with pixels as they are stored, and with what would make them upright."""
    if not data:
        raise DataError(f"{data.name}: empty, 0 bytes")
    if not data.startswith(jpeg.SIGNATURE):
        return decode_with_pillow(data, unchanged)
    header = jpeg.read_header(data)
    if header.is_ordinary and (not unchanged or header.channels == 3):
        return header, header.orientation
    if header.is_ordinary:
        header.whole(borrow=True)  # raises on damage that Pillow would paint grey
    header.require_end_marker()
    return decode_with_pillow(data, unchanged)


def read_file(path: str) -> Encoded:
    """The bytes of a regular file or a `Url`, with its name and version."""
    if isinstance(path, Url):
        return _read_object(path)
    try:
        descriptor = os.open(path, _OPEN_FLAGS)  # without blocking, or a pipe would hang us
        try:
            status = os.fstat(descriptor)
            data = Encoded(_content(descriptor, status))
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        raise DataError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    data.name = path
    data.set_version(len(data), status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    return data


def check_options(mode: str, max_pixels: int) -> None:
    """Raise ValueError for a `mode` or `max_pixels` that `decode` does not take."""
    if mode not in ("RGB", "unchanged"):
        raise ValueError(f'mode must be "RGB" or "unchanged", not {mode!r}')
    if not max_pixels >= 1:
        raise ValueError(f"max_pixels must be positive, not {max_pixels!r}")


def _loaded(data: object) -> Encoded:
    if isinstance(data, str | os.PathLike):
        return read_file(as_url(data) or os.fspath(data))
    return as_encoded(data)


def _read_object(url: Url) -> Encoded:
    from batchwell.storage.remote.objects import read_whole

    facts, content = read_whole(url)
    data = Encoded(content)
    data.name = str(url)
    data.set_version(len(data), zlib.crc32(content if facts.etag is None else facts.etag.encode()))
    return data


def _content(descriptor: int, status: os.stat_result) -> bytes:
    if not stat.S_ISREG(status.st_mode):
        raise OSError("not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise OSError(f"{status.st_size:,} bytes is over the limit of 4 GiB for one image")
    content = os.read(descriptor, min(status.st_size, 1 << 30))
    while len(content) < status.st_size and (more := os.read(descriptor, 1 << 24)):
        content += more
    return content
