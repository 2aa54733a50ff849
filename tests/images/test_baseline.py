"""What the check of a JPEG's structure lets through to the GPU's engines."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, JpegImagePlugin

from batchwell.images import baseline
from batchwell.images.baseline import is_whole_baseline
from testdata.images import encoded, photo, real_photos

PIXELS = photo(70, 81)
PLAIN, WITH_RESTARTS = encoded(PIXELS), encoded(PIXELS, restart_marker_blocks=2)
has_restarts = pytest.mark.skipif(b"\xff\xdd" not in WITH_RESTARTS, reason="this Pillow writes no restarts")


@pytest.mark.parametrize("subsampling", range(3))
@pytest.mark.parametrize(
    "options", [{}, {"optimize": True}, {"restart_marker_blocks": 7}, {"comment": PLAIN}]
)
def test_plain_jpegs_pass(subsampling, options):
    data = encoded(PIXELS, subsampling=subsampling, **options)
    assert is_whole_baseline(data) and is_whole_baseline(data + b"what a camera appends")


@pytest.mark.parametrize(
    "options", [{"progressive": True}, {"mode": "L"}, {"mode": "CMYK"}, {"format": "PNG"}]
)
def test_other_kinds_do_not(options):
    assert not is_whole_baseline(encoded(PIXELS, **options))


def test_rgb_coding_and_missing_tables_do_not():
    adobe = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
    assert is_whole_baseline(PLAIN[:2] + adobe + b"\x01" + PLAIN[2:])
    assert not is_whole_baseline(PLAIN[:2] + adobe + b"\x00" + PLAIN[2:])
    for marker in (b"\xff\xc4", b"\xff\xdb"):
        assert not is_whole_baseline(PLAIN.replace(marker, b"\xff\xfe", 1))  # now a comment


def test_a_file_cut_at_any_length_does_not():
    for data in (WITH_RESTARTS, encoded(PIXELS, comment=PLAIN)):  # as with a thumbnail, and its end marker
        assert not any(is_whole_baseline(data[:length]) for length in range(len(data)))


def test_zeros_or_another_file_after_the_cut_do_not():
    assert not is_whole_baseline(PLAIN[:900] + bytes(600) + PLAIN[1500:])
    assert not is_whole_baseline(PLAIN[:900] + PLAIN)


@has_restarts
def test_a_lost_restart_marker_is_seen():
    third, fourth = (WITH_RESTARTS.index(bytes([0xFF, kind]), 700) for kind in (0xD2, 0xD3))
    assert not is_whole_baseline(WITH_RESTARTS[:third] + WITH_RESTARTS[fourth:])
    assert not is_whole_baseline(WITH_RESTARTS[:third] + b"\xff\xd9")


@pytest.mark.skipif(not real_photos(), reason="needs the third-party photographs")
def test_real_photographs_pass_where_pillow_describes_them_as_plain():
    for path in real_photos():
        image = Image.open(io.BytesIO(data := path.read_bytes()))
        is_plain = (
            image.mode == "RGB"
            and "progressive" not in image.info
            and JpegImagePlugin.get_sampling(image) >= 0
        )
        assert is_whole_baseline(data) == is_plain, path


@pytest.fixture(scope="module")
def bounds_checked():
    return baseline.numba.njit(baseline._is_whole_baseline.py_func, boundscheck=True)


@given(st.lists(st.tuples(st.integers(0, 640), st.integers(0, 255)), max_size=3), st.integers(0, 3000))
def test_no_damage_makes_it_read_outside_the_file(bounds_checked, changes, length):
    data = np.frombuffer(WITH_RESTARTS, np.uint8).copy()
    for place, value in changes:
        data[place] = value
    assert bounds_checked(data[:length]) == is_whole_baseline(data[:length].tobytes())
