import io
import struct

import numpy as np
import pytest
from PIL import Image

from batchwell import DataError
from batchwell.images import decode
from testdata.images import deep_png, encoded, photo


@pytest.mark.parametrize("mode", ["RGB", "unchanged"])
@pytest.mark.parametrize("claimed_height", [6, 6_000_000])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_png_with_fewer_rows_than_it_claims_is_not_padded(channels, claimed_height, mode):
    with pytest.raises(DataError, match="ends before its last row"):
        decode(deep_png(np.full((5, 6, channels), 999), (6, claimed_height)), mode)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
def test_a_png_that_really_ends_in_black_is_whole(mode):
    pixels = np.zeros((99, 101, 4), np.uint8)
    pixels[:90] = np.random.default_rng(0).integers(0, 256, (90, 101, 4))
    data = encoded(pixels, "PNG", mode)
    assert np.array_equal(decode(data), np.asarray(Image.open(io.BytesIO(data)).convert("RGBA"))[..., :3])


def test_a_tiff_with_too_few_strips_is_not_padded():
    data = encoded(photo(20, 30), "TIFF", tiffinfo={278: 10})
    true_height, claimed_height = (struct.pack("<HHII", 257, 4, 1, height) for height in (20, 30))
    with pytest.raises(DataError, match="strips"):
        decode(data.replace(true_height, claimed_height))
