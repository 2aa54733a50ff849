import io
import sys

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from batchwell import DataError
from batchwell.images import jpeg
from batchwell.images.libjpeg import pillows_libjpeg
from batchwell.images.pixels import Box
from batchwell.storage.encoded import Encoded
from testdata.images import encoded, photo
from tests.support import run_python, write_script


def sampled(sampling):
    return lambda pixels: simplejpeg.encode_jpeg(pixels, colorsubsampling=sampling)


def without_last_scans(pixels):
    scans = encoded(pixels, progressive=True).split(b"\xff\xda")
    return b"\xff\xda".join(scans[:3]) + b"\xff\xd9"


KINDS = {
    **{sampling: sampled(sampling) for sampling in ("444", "422", "420", "440", "411", "Gray")},
    "progressive": lambda pixels: encoded(pixels, progressive=True),
    "coarse": without_last_scans,
    "restarts": lambda pixels: encoded(pixels, restart_marker_blocks=3),
    "padded": lambda pixels: encoded(pixels)[:-2] + b"\0" * 40 + b"\xff\xd9",
    "CMYK": lambda pixels: encoded(pixels, mode="CMYK"),
}


def opened(data):
    data = Encoded(data)
    data.cell = np.zeros(1, np.uint32)
    return jpeg.read_header(data)


def random_box(random, height, width):
    (top, bottom), (left, right) = (
        sorted(random.integers(side, size=2).tolist()) for side in (height, width)
    )
    return Box(top, left, bottom - top + 1, right - left + 1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_part_is_that_part_of_the_whole_picture(kind):
    random = np.random.default_rng(0)
    for size in [(1, 1), (3, 70), (70, 3), (16, 16), (129, 255), (203, 331)]:
        data = KINDS[kind](photo(*size))
        for shrink in (1, 2, 4, 8):
            whole = opened(data).whole(shrink)
            for _ in range(12):
                header, box = opened(data), random_box(random, *whole.shape[:2])
                for _ in ("checked to the end", "known to be sound"):
                    assert np.array_equal(header.part(box, shrink), box.cut(whole)), (size, shrink, box)


@pytest.mark.parametrize("has_libjpeg", [True, False])
def test_a_part_has_pillows_values_with_or_without_its_libjpeg(has_libjpeg, monkeypatch):
    if not has_libjpeg:
        monkeypatch.setattr(jpeg, "pillows_libjpeg", lambda: None)
    data, box = encoded(photo()), Box(37, 41, 30, 50)
    assert np.array_equal(opened(data).part(box), box.cut(np.array(Image.open(io.BytesIO(data)))))


@pytest.mark.skipif(pillows_libjpeg() is None, reason="Pillow's JPEG library cannot decode a part")
def test_a_part_is_decoded_without_the_rest():
    memory = opened(encoded(photo(400, 400))).part(Box(200, 200, 8, 8)).base
    assert memory.size < 3 * 50 * 10


@pytest.mark.parametrize("kind", ["420", "restarts"])
def test_damage_raises_for_a_part_exactly_when_it_does_for_the_whole(kind):
    random, sound, outcomes = np.random.default_rng(1), KINDS[kind](photo(64, 80)), set()

    def raises(read):
        try:
            read()
        except DataError:
            return True
        return False

    for _ in range(400):
        data = bytearray(sound[: random.integers(len(sound))] if random.random() < 0.2 else sound)
        for at in random.integers(3, max(len(data), 4), random.integers(3)) if len(data) > 3 else ():
            data[at] = random.integers(256)
        if raises(lambda data=data: opened(data)) or not (header := opened(data)).is_ordinary:
            continue
        if max(header.size) < 1000:
            box = random_box(random, *header.size)
            outcomes.add(expected := raises(header.whole))
            assert raises(lambda data=data, box=box: opened(data).part(box)) == expected
    assert outcomes == {True, False}


@pytest.mark.skipif(pillows_libjpeg() is None, reason="Pillow's JPEG library cannot decode a part")
def test_a_file_that_libjpeg_gives_up_on_is_not_kept_alive():
    data = Encoded(encoded(photo())[:-2] + b"\xff\xc4\x00\x03\xff\xff\xd9")  # a broken table at its end
    references = sys.getrefcount(data)
    assert pillows_libjpeg().region(data, Box(9, 9, 20, 20), 1, True, bytearray) is None
    assert sys.getrefcount(data) == references


def test_libjpeg_writes_only_into_its_own_memory(tmp_path):
    script = """
        import gc
        from concurrent.futures import ThreadPoolExecutor
        from tests.images.test_jpeg_parts import *

        data = encoded(photo())
        for _ in range(100):  # each thread sets up a decoder, between blocks that Python checks when freed
            with ThreadPoolExecutor(1) as thread:
                before = [bytearray(b"x" * 168) for _ in range(50)]
                thread.submit(opened(data).part, Box(9, 9, 20, 20)).result()
            assert set(map(bytes, before)) == {b"x" * 168}
        gc.collect()
    """
    run_python(write_script(tmp_path, script), PYTHONMALLOC="debug")
