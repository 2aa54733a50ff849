"""Encoded images, as people store them in HDF5."""

import io

import h5py
import numpy as np
import pytest
from PIL import Image

import batchwell
from batchwell import DataError, augment, hdf5, images
from batchwell.cli.data.hdf5_script import choose_script
from batchwell.hdf5.tools.description import describe_file
from testdata.images import encoded, photo

FORMATS = ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "PPM", "JPEG2000"]


def pictures(format, count=3):
    """Of different sizes. Their black rows make the uncompressed files end in zeros."""
    files = []
    for number in range(count):
        pixels = photo(24 + number, 32, seed=number).copy()
        pixels[[0, -1]] = 0
        files.append(encoded(pixels, format))
    return files


def by_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def as_keys(make):
    def store(path, files, transform):
        with h5py.File(path, "w") as file:
            for number, data in enumerate(files):
                file[f"images/{number}"] = make(data)
        return hdf5.Keyed(path, "images", transform=transform)

    return store


def as_rows(kind, **options):
    def store(path, files, transform):
        padded = np.array(files)
        with h5py.File(path, "w") as file:
            file.create_dataset("images", data=padded.view(f"{kind}{padded.itemsize}"), **options)
        return hdf5.Rows(path, "images", transform=transform)

    return store


def as_ragged_rows(path, files, transform):
    with h5py.File(path, "w") as file:
        column = file.create_dataset("images", len(files), h5py.vlen_dtype(np.uint8))
        for number, data in enumerate(files):
            column[number] = np.frombuffer(data, np.uint8)
    return hdf5.Rows(path, "images", transform=transform)


WAYS = {
    "opaque keys": as_keys(np.void),
    "string keys": as_keys(np.array),
    "opaque rows": as_rows("V"),
    "string rows": as_rows("S"),
    "compressed string rows": as_rows("S", compression="gzip", chunks=(3,)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("format", FORMATS)
def test_stored_images_decode_as_their_files_do(tmp_path, way, format):
    files = pictures(format)
    source = WAYS[way](tmp_path / "a.h5", files, images.decode)
    (batch,) = batchwell.DataLoader(source, 3, collate_fn=list)
    for number, data in enumerate(files):
        np.testing.assert_array_equal(source[number], by_pillow(data))
        np.testing.assert_array_equal(batch[number], by_pillow(data))


@pytest.mark.parametrize("way", WAYS)
def test_stored_images_cross_from_workers_and_go_through_augment(tmp_path, way):
    files = pictures("JPEG")
    (batch,) = batchwell.DataLoader(WAYS[way](tmp_path / "a.h5", files, None), 3, num_workers=1)
    assert list(batch) == files
    assert batch[0].tobytes() == batch[0].item() == files[0]  # as for an np.void
    assert batch[0].encode("utf-8", "surrogateescape") == files[0]  # as for the first release's str
    crop = augment.CenterCrop(16)
    (batch,) = batchwell.DataLoader(WAYS[way](tmp_path / "b.h5", files, crop), 3)
    np.testing.assert_array_equal(batch, [crop(by_pillow(data)) for data in files])


@pytest.mark.parametrize("opener", [h5py.File, hdf5.File])
@pytest.mark.parametrize("format", FORMATS)
def test_opaque_values_decode_and_go_through_augment_as_h5py_gives_them(tmp_path, opener, format):
    files, crop = pictures(format), augment.CenterCrop(16)
    as_rows("V")(tmp_path / "a.h5", files, None)
    with opener(tmp_path / "a.h5", "r") as file:
        values = list(file["images"])
    for value, data in zip(values, files, strict=True):
        assert type(value) is np.void
        np.testing.assert_array_equal(images.decode(value), by_pillow(data))
        np.testing.assert_array_equal(crop(value), crop(by_pillow(data)))
        np.testing.assert_array_equal(augment.Compose([np.flipud])(value), by_pillow(data)[::-1])


def test_a_record_is_not_taken_for_an_image():
    record = np.zeros(1, [("image", "V8"), ("label", "i4")])[0]
    with pytest.raises(TypeError, match="not void"):
        images.decode(record)


def test_images_of_variable_length_decode_and_go_through_augment(tmp_path):
    files, crop = pictures("JPEG"), augment.CenterCrop(16)
    np.testing.assert_array_equal(
        as_ragged_rows(tmp_path / "a.h5", files, images.decode)[1], by_pillow(files[1])
    )
    np.testing.assert_array_equal(
        as_ragged_rows(tmp_path / "b.h5", files, crop)[1], crop(by_pillow(files[1]))
    )


def test_text_that_begins_like_an_image_stays_text_and_other_opaque_values_stay_as_they_are(tmp_path):
    texts = [b"BMW 320i, red", b"GIF89a is a format", b"RIFF in WEBP", b"P6 is a bus", b"II", b"caf\xe9"]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["text"] = np.array(texts)
        file["opaque"] = np.array([b"ab\0\0"] * len(texts), "V4")
    samples = list(hdf5.Rows(tmp_path / "a.h5", ["text", "opaque"]))
    assert [text for text, _ in samples] == [text.decode(errors="surrogateescape") for text in texts]
    assert type(samples[0][1]) is np.void and samples[0][1].tobytes() == b"ab\0\0"


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("spoil", [lambda data: data[:-40], lambda data: b"junk" + data[4:]])
def test_a_damaged_image_raises_with_no_binary_in_the_message(tmp_path, way, spoil):
    first, *others = pictures("JPEG")
    source = WAYS[way](tmp_path / "a.h5", [spoil(first), *others], images.decode)
    with pytest.raises(DataError) as caught:
        source[0]
    assert str(caught.value).isprintable() and len(str(caught.value)) < 300


def test_inspect_offers_keyed_for_opaque_values_of_different_lengths(tmp_path):
    WAYS["opaque keys"](tmp_path / "a.h5", pictures("BMP", 9), None)
    path = str(tmp_path / "a.h5")
    assert "Keyed(" in choose_script(describe_file(path) | {"paths": path}).code["code"]
