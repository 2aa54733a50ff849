"""`batchwell run --fast`. The expected batches are those of torch's loader, which it leaves alone."""

import tarfile

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps

from batchwell import BatchwellWarning, DataLoader
from batchwell.integrations import image_datasets
from testdata.images import deep_png, encoded, photo, write_folder
from tests.support import assert_same

timm = pytest.importorskip("timm.data")
datasets = pytest.importorskip("torchvision.datasets")
T = pytest.importorskip("torchvision.transforms")


@pytest.fixture(scope="module", autouse=True)
def _fast():
    image_datasets.install()
    yield
    while image_datasets._wrapped_classes:
        owner, name = image_datasets._wrapped_classes.popitem()
        setattr(owner, name, getattr(owner, name).__wrapped__)


def crop(*first):
    return T.Compose([*first, T.CenterCrop((20, 30)), T.PILToTensor()])


def timms_folder(root, transform):
    return timm.ImageDataset(str(root), transform=transform)


def timms_tar(root, transform):
    with tarfile.open(root.with_suffix(".tar"), "w") as archive:
        archive.add(root, ".")
    return timms_folder(root.with_suffix(".tar"), transform)


def assert_as_under_torch(dataset, **options):
    expected = list(torch.utils.data.DataLoader(dataset, 4))
    assert_same(list(DataLoader(dataset, 4, **options)), expected)


@pytest.mark.parametrize("make", [datasets.ImageFolder, timms_folder, timms_tar])
def test_jpegs_go_through_our_decoder_and_stay_unturned(tmp_path, monkeypatch, make):
    root = write_folder(tmp_path / "train")
    (root / "ant/turned.jpg").write_bytes(encoded(photo(), orientation=6))
    dataset = make(root, crop())
    expected = list(torch.utils.data.DataLoader(dataset, 4))
    monkeypatch.delattr(Image, "open")
    assert_same(list(DataLoader(dataset, 4, num_workers=1)), expected)


@pytest.mark.parametrize("make", [datasets.ImageFolder, timms_folder])
def test_other_files_give_what_the_library_makes_of_them(tmp_path, make):
    files = {
        "grey.jpg": encoded(photo(), mode="L"),
        "cmyk.jpg": encoded(photo(), mode="CMYK", orientation=3),
        "progressive.jpg": encoded(photo(), progressive=True),
        "png.jpg": encoded(photo(), "PNG", mode="P", orientation=6),
        "deep.png": deep_png(photo()[..., :1].astype(np.uint16) * 2),
    }
    (tmp_path / "odd").mkdir()
    for name, content in files.items():
        (tmp_path / "odd" / name).write_bytes(content)
    assert_as_under_torch(make(tmp_path, crop()))


@pytest.mark.parametrize("make", [datasets.ImageFolder, timms_folder])
def test_a_damaged_file_is_named_and_left_to_the_library(tmp_path, monkeypatch, make):
    (write_folder(tmp_path) / "bee/1.jpg").write_bytes(encoded(photo())[:-900])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", make is datasets.ImageFolder)  # timm skips it
    with pytest.warns(BatchwellWarning, match=r"leaves .*bee/1.jpg to the dataset.s own decoder"):
        assert_as_under_torch(make(tmp_path, crop()))


def test_a_scripts_own_ways_of_reading_are_kept(tmp_path):
    class WithIndex(datasets.ImageFolder):
        def __getitem__(self, index):
            return *super().__getitem__(index), index

    (write_folder(tmp_path) / "ant/turned.jpg").write_bytes(encoded(photo(), orientation=6))
    assert_as_under_torch(datasets.ImageFolder(tmp_path, crop(ImageOps.exif_transpose)))
    assert_as_under_torch(
        datasets.ImageFolder(tmp_path, crop(), loader=lambda path: Image.open(path).rotate(9))
    )
    assert_as_under_torch(timm.ImageDataset(str(tmp_path), input_img_mode="L", transform=crop()))
    assert_as_under_torch(WithIndex(tmp_path, crop(), target_transform=lambda label: -label))
    assert "only if its own __getitem__ calls" in image_datasets.report(WithIndex(tmp_path, crop()))


def test_a_change_to_the_transform_takes_effect_with_the_next_batch(tmp_path):
    dataset = datasets.ImageFolder(write_folder(tmp_path), crop())
    batches = iter(DataLoader(dataset, 4))
    assert next(batches)[0].shape == (4, 3, 20, 30)
    dataset.transform.transforms[0].size = (9, 9)
    assert next(batches)[0].shape == (4, 3, 9, 9)


def test_datasets_that_decode_for_themselves_get_the_conversion(monkeypatch):
    pictures = [(Image.fromarray(photo(seed=seed)), seed) for seed in range(4)]
    sources = [datasets.FakeData(4, (3, 32, 32), transform=crop())]
    sources.append(timm.IterableImageDataset("", reader=pictures, transform=crop()))
    expected = [list(torch.utils.data.DataLoader(each, 4)) for each in sources]
    monkeypatch.delattr(T.CenterCrop, "forward")
    assert_same([list(DataLoader(each, 4)) for each in sources], expected)


def test_pictures_can_be_made_on_the_gpu(tmp_path, gpu):
    dataset = datasets.ImageFolder(write_folder(tmp_path, per_class=1), crop())
    [(images, _)] = DataLoader(dataset, 3, device=gpu.device, transform_on="gpu")
    assert_same(images.cpu(), torch.stack([image for image, _ in dataset]))


def test_it_says_when_there_is_nothing_to_convert():
    assert image_datasets.report(range(3)).startswith("range stays as it is")
