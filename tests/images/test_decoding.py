import io
import os
import re

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageFile, ImageOps

from batchwell import DataError, augment
from batchwell.images import decode
from testdata import third_party
from testdata.images import deep_png, encoded, photo, real_photos

PHOTO = photo(61, 83)
ORDINARY = {
    **{f"jpeg {sampling}": encoded(PHOTO, subsampling=sampling) for sampling in ("4:4:4", "4:2:2", "4:2:0")},
    "jpeg progressive": encoded(PHOTO, progressive=True),
    "jpeg restarts": encoded(PHOTO, restart_marker_rows=1),
    "jpeg without colour transform": encoded(PHOTO, keep_rgb=True),
    **{f"jpeg {mode}": encoded(PHOTO, mode=mode) for mode in ("L", "CMYK")},
    **{f"png {mode}": encoded(PHOTO, "PNG", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")},
    "png palette transparency": encoded(PHOTO, "PNG", "P", transparency=bytes(range(200))),
    "webp": encoded(PHOTO, "WEBP"),
    "webp lossless": encoded(PHOTO, "WEBP", "RGBA", lossless=True),
    **{f"bmp {mode}": encoded(PHOTO[:, :80], "BMP", mode) for mode in ("P", "RGB")},
    "gif": encoded(PHOTO, "GIF"),
    **{f"tiff {mode}": encoded(PHOTO, "TIFF", mode) for mode in ("L", "RGB", "RGBA", "CMYK")},
    **{f"tiff {codec}": encoded(PHOTO, "TIFF", compression=codec) for codec in ("tiff_lzw", "jpeg")},
    "ppm": encoded(PHOTO, "PPM"),
}


def pillow(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA"))[..., :3]


def assert_within_rounding(ours, theirs):
    assert ours.shape == theirs.shape
    assert np.abs(ours.astype(int) - theirs).max() <= 1


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("kind", ORDINARY)
def test_every_ordinary_file_is_rgb_within_rounding_of_pillow(kind):
    pixels = decode(ORDINARY[kind])
    assert_within_rounding(pixels, pillow(ORDINARY[kind]))
    assert pixels.dtype == np.uint8 and pixels.flags.writeable and pixels.flags.c_contiguous


@pytest.mark.parametrize("sampling", ["411", "440"])
def test_rare_jpeg_samplings_decode(sampling):
    cv2 = pytest.importorskip("cv2")
    option = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")]
    data = cv2.imencode(".jpg", PHOTO, option)[1]
    assert_within_rounding(decode(data), pillow(data.tobytes()))


@pytest.mark.parametrize("kind", ["jpeg L", "jpeg CMYK", "jpeg 4:2:0", "png P", "png LA", "png RGBA", "gif"])
def test_unchanged_keeps_the_channels_of_the_file(kind):
    assert_within_rounding(
        decode(ORDINARY[kind], "unchanged"), np.asarray(Image.open(io.BytesIO(ORDINARY[kind])))
    )


def test_real_files_match_pillow():
    if not real_photos():
        pytest.skip("no third-party photos")
    for path in real_photos()[::4] + sorted(third_party("exif").glob("*.jpg")):
        assert_within_rounding(decode(path), pillow(path.read_bytes()))


@pytest.mark.parametrize("is_ycck", [False, True])
def test_every_mix_of_inks_is_within_rounding_of_pillow(is_ycck):
    inks = np.random.default_rng(0).integers(0, 256, (128, 128, 4), np.uint8)
    file = io.BytesIO()
    Image.frombytes("CMYK", (128, 128), inks.tobytes()).save(file, "JPEG", quality=95)
    data = simplejpeg.encode_jpeg(inks, 95, "CMYK") if is_ycck else file.getvalue()
    assert_within_rounding(decode(data), pillow(data))
    assert_within_rounding(augment.CenterCrop(64)(data), pillow(data)[32:96, 32:96])


def test_the_name_of_a_file_does_not_matter(tmp_path):
    (tmp_path / "a.JPEG").write_bytes(ORDINARY["png RGB"])
    assert np.array_equal(decode(str(tmp_path / "a.JPEG")), PHOTO)


@pytest.mark.parametrize("wrap", [bytearray, memoryview, lambda data: np.frombuffer(data, np.uint8)])
def test_any_buffer_of_bytes_decodes(wrap):
    assert np.array_equal(decode(wrap(ORDINARY["png RGB"])), PHOTO)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_png_is_scaled_or_kept(channels):
    deep = np.random.default_rng(0).integers(0, 65536, (9, 11, channels), np.uint16)
    colour = deep[..., :3] if channels >= 3 else deep[..., [0, 0, 0]]
    assert_within_rounding(decode(deep_png(deep)), np.round(colour / 257))
    kept = decode(deep_png(deep), "unchanged")
    assert kept.dtype == np.uint16 and np.array_equal(kept, deep.squeeze())


@pytest.mark.parametrize("shape", [(9, 11), (9, 11, 3)])
@pytest.mark.parametrize("compression", [1, 5, 8])
def test_16_bit_tiff_is_scaled_or_kept(shape, compression):
    cv2 = pytest.importorskip("cv2")
    deep = np.random.default_rng(0).integers(0, 65536, shape, np.uint16)
    data = cv2.imencode(
        ".tif", deep[..., ::-1] if deep.ndim == 3 else deep, [cv2.IMWRITE_TIFF_COMPRESSION, compression]
    )[1]
    assert_within_rounding(decode(data), np.broadcast_to(np.round(np.atleast_3d(deep) / 257), (9, 11, 3)))
    assert np.array_equal(decode(data, "unchanged"), deep)


def test_float_pixels_are_kept_on_request_and_never_clipped():
    depth = np.linspace(-5, 900, 12, dtype=np.float32).reshape(3, 4)
    assert np.array_equal(decode(encoded(depth, "TIFF"), "unchanged"), depth)
    with pytest.raises(DataError, match='mode="unchanged"'):
        decode(encoded(depth, "TIFF"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("pillow_pads", [False, True])
@pytest.mark.parametrize("kind", ORDINARY)
def test_a_truncated_file_raises_with_its_path(kind, pillow_pads, tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", pillow_pads)
    data = ORDINARY[kind]
    for length in (0, 3, 30, len(data) // 2, len(data) - 20):
        (tmp_path / "cut.jpg").write_bytes(data[:length])
        for mode in ("RGB", "unchanged"):
            with pytest.raises(DataError, match=re.escape(str(tmp_path / "cut.jpg"))):
                decode(tmp_path / "cut.jpg", mode)
    assert ImageFile.LOAD_TRUNCATED_IMAGES is pillow_pads


@pytest.mark.parametrize("kind", ["jpeg 4:2:0", "jpeg L", "jpeg restarts", "jpeg progressive"])
@pytest.mark.parametrize("mode", ["RGB", "unchanged"])
def test_a_truncated_jpeg_with_an_end_marker_raises(kind, mode):
    with pytest.raises(DataError, match="truncated or damaged"):
        decode(ORDINARY[kind][:-60] + b"\xff\xd9", mode)


def test_a_jpeg_cut_within_the_header_of_its_scan_raises():
    data = ORDINARY["jpeg 4:2:0"]
    scan = data.index(b"\xff\xda")
    for length in range(scan, scan + 16):
        with pytest.raises(DataError, match="truncated or damaged"):
            decode(data[:length] + b"\xff\xd9")


def test_a_png_with_a_changed_byte_raises():
    data = bytearray(encoded(PHOTO, "PNG", compress_level=0))
    data[5000] ^= 1
    with pytest.raises(DataError, match="damaged"):
        decode(data)


def test_what_cameras_leave_in_and_after_a_jpeg_is_harmless():
    data = ORDINARY["jpeg 4:2:0"]
    table = data.index(b"\xff\xdb")
    junk_in_header = data[:table] + b"junk" + data[table:]
    odd = [
        data + b"a motion photo",
        data[:-2] + bytes(40) + data[-2:],
        junk_in_header,
        data[:11] + b"\3" + data[12:],
    ]
    scan = data.index(b"\xff\xda")
    odd.append(data[: scan + 12] + b"\0" + data[scan + 13 :])  # phones that leave the scan's bounds at zero
    for each in odd:
        assert np.array_equal(decode(each), decode(data))
    with pytest.raises(DataError, match="truncated"):
        decode(junk_in_header[:-60])


def test_what_is_not_an_image_raises_with_its_path(tmp_path):
    (tmp_path / "page.jpg").write_text("<html>404</html>")
    (tmp_path / "script.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n")
    os.mkfifo(tmp_path / "pipe.jpg")
    causes = {
        "page.jpg": "<html>",
        "script.jpg": "not an image",
        "pipe.jpg": "not a regular",
        "gone.jpg": "No such",
    }
    for name, cause in causes.items():
        with pytest.raises(DataError, match=f"{name}.*{cause}"):
            decode(tmp_path / name)


@pytest.mark.parametrize("pillow_limit", [None, 100])
def test_the_pixel_limit_is_ours_alone(pillow_limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    data = ORDINARY["jpeg 4:2:0"]
    frame = data.index(b"\xff\xc0") + 5
    for bomb in (
        data[:frame] + b"\xf0\0\xf0\0" + data[frame + 4 :],
        deep_png(np.zeros((1, 1, 3)), (10**5, 10**5)),
    ):
        with pytest.raises(DataError, match="max_pixels"):
            decode(bomb)
    for kind in ("jpeg 4:2:0", "png RGB"):
        assert decode(ORDINARY[kind], max_pixels=61 * 83).shape == (61, 83, 3)
        with pytest.raises(DataError, match="max_pixels"):
            decode(ORDINARY[kind], max_pixels=61 * 83 - 1)
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="mode"):
        decode(ORDINARY["gif"], "BGR")
    with pytest.raises(TypeError, match="int"):
        decode(12)


@pytest.mark.filterwarnings("ignore")
def test_mutated_files_decode_or_raise_data_error():
    generator = np.random.default_rng(0)
    outcomes = set()
    for data in list(ORDINARY.values()) * 20:
        mutant = np.frombuffer(data, np.uint8).copy()
        mutant[generator.integers(0, min(len(data), generator.choice([200, 10**6])), 3)] = generator.integers(
            0, 256, 3
        )
        try:
            outcomes.add(decode(mutant, max_pixels=10**6).shape[2])
        except DataError:
            outcomes.add("refused")
    assert outcomes == {3, "refused"}
