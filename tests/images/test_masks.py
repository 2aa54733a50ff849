import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from batchwell import DataError
from batchwell.images.mask_png import plain_png_values
from batchwell.images.masks import decoded_mask, pil_mask
from batchwell.storage.encoded import Encoded
from testdata.images import encoded, photo


def png_of_rows(rows, height=None):
    """Grey, from rows that each begin with their filter."""
    header = struct.pack(">IIB4x", rows.shape[1] - 1, height or len(rows), 8)
    packed = zlib.compress(rows.tobytes())
    chunks = (b"IHDR" + header, b"IDAT" + packed[:9], b"IDAT" + packed[9:], b"IEND")
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    return Encoded(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def test_every_filter_gives_pillows_values():
    generator = np.random.default_rng(0)
    for levels in (2, 256) * 20:
        rows = generator.integers(0, levels, generator.integers(2, 40, 2)).astype(np.uint8)
        rows[:, 0] = generator.integers(0, 5, len(rows))
        data = png_of_rows(rows)
        assert np.array_equal(plain_png_values(data), Image.open(io.BytesIO(data)))


def test_damage_is_never_passed_over():
    rows = np.ones((9, 9), np.uint8)
    sound = png_of_rows(rows)
    cut = [sound[:length] for length in range(len(sound) - 4)]
    changed = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(len(sound) - 12)]
    for data in (*cut, *changed, png_of_rows(rows, height=10), png_of_rows(rows * 5)):
        with pytest.raises(DataError):
            decoded_mask(Encoded(data))


def test_stored_values_are_kept_at_every_depth():
    classes = photo()[..., 0] % 3
    few = Image.fromarray(classes)
    few.putpalette([9, 9, 9, 200, 0, 0, 0, 0, 200])  # which Pillow saves with two bits
    images = [(few, classes), (Image.fromarray(classes > 0), classes > 0)]
    images += [
        (Image.fromarray(values), values)
        for values in (classes * np.uint16(999), classes // 2 * 255, photo())
    ]
    for image, expected in images:
        assert np.array_equal(pil_mask(image).values, expected)
        for format in ("PNG", "TIFF"):
            file = io.BytesIO()
            image.save(file, format)
            assert np.array_equal(decoded_mask(Encoded(file.getvalue())).values, expected)


def test_the_limit_of_pixels_holds():
    data = Encoded(encoded(np.zeros((20, 20), np.uint8), "PNG"))
    data.max_pixels = 399
    with pytest.raises(DataError, match="max_pixels"):
        decoded_mask(data)


def test_a_png_with_a_second_header_is_refused():
    """Pillow would go by the second, and add black rows."""
    small, tall = (encoded(np.zeros((height, 4), np.uint8), "PNG") for height in (2, 900))
    header_end = 33
    with pytest.raises(DataError, match=r"header .* comes again"):
        decoded_mask(Encoded(small[:header_end] + tall[8:header_end] + small[header_end:]))
