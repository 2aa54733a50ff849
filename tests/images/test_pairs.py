import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from batchwell import BatchwellWarning, DataError, DataLoader
from batchwell import augment as A
from batchwell.augment.gpu import torch_kernels
from batchwell.images import Pairs
from testdata.images import MEAN, STD, encoded, photo
from tests.support import assert_same

NAMES = ["a", "a.b", "city/1", "city/2"]
TRAIN = A.Compose([A.RandomResizedCrop(16), A.RandAugment(), A.Normalize(MEAN, STD)], mask_fill=255)


def mask_of(number):
    return photo(24, 32, number)[..., 0] // 12


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def write_pairs(images, masks, mask_ending=".png", orientation=None):
    for number, name in enumerate(NAMES):
        write(images / f"{name}.jpg", encoded(photo(24, 32, number), orientation=orientation))
        mask, file = Image.fromarray(mask_of(number)), io.BytesIO()
        mask.putpalette(photo(16, 16).tobytes())
        mask.save(file, "PNG")
        write(masks / f"{name}{mask_ending}", file.getvalue())
    return images, masks


@pytest.fixture
def folders(tmp_path):
    return write_pairs(tmp_path / "images", tmp_path / "masks")


def assert_holds_all(pairs, images):
    expected = [(np.asarray(Image.open(images / f"{name}.jpg")), mask_of(n)) for n, name in enumerate(NAMES)]
    assert_same(list(pairs), expected)


def test_files_are_matched_by_name(folders):
    images, masks = folders
    for litter in (images / ".DS_Store", images / "._a.jpg", masks / "notes.txt", masks / ".cache/a.png"):
        write(litter, b"litter")
    pairs = pickle.loads(pickle.dumps(Pairs(images, masks)))
    assert_holds_all(pairs, images)
    assert (pairs.sample_name(2), pairs.mask_name(2)) == (f"{images}/city/1.jpg", f"{masks}/city/1.png")


@pytest.mark.parametrize(("folder", "ending"), [(".", "_mask.png"), (".", ".png"), ("masks", None)])
def test_masks_may_lie_among_the_images(tmp_path, folder, ending):
    images, masks = write_pairs(tmp_path, tmp_path / folder, ending or ".png")
    assert_holds_all(Pairs(images, masks, mask_ending=ending), images)


def test_a_file_without_a_partner_is_named(folders):
    images, masks = folders
    (masks / "city/1.png").rename(masks / "stray.png")
    with pytest.raises(
        DataError, match=r"no mask belongs to city/1\.jpg\. .* no image belongs to stray\.png"
    ):
        Pairs(images, masks)
    with pytest.raises(DataError, match="no mask for city/1"):
        Pairs(images, masks, names=["a", "city/1"])
    chosen = Pairs(images, masks, names=io.StringIO("\ufeffcity/2\r\n\r\na\r\n", newline=""))
    assert_same([mask for _, mask in chosen], [mask_of(3), mask_of(0)])
    write(images / "a.png", b"")
    with pytest.raises(DataError, match=r"a\.jpg and a\.png have the same name"):
        Pairs(images, masks, names=["a"])


def test_swapped_folders_give_a_warning(folders):
    with pytest.warns(BatchwellWarning, match=r"a\.jpg is a JPEG.*swapped"):
        Pairs(*folders[::-1])


def test_names_that_all_differ_suggest_an_ending(tmp_path):
    with pytest.raises(DataError, match="mask_ending="):
        Pairs(*write_pairs(tmp_path / "images", tmp_path / "masks", "_gt.png"))


@pytest.mark.parametrize(
    "transform", [TRAIN, A.Compose([A.Views(TRAIN, 2)]), A.Views(TRAIN, 2), A.CenterCrop(9)]
)
def test_batches_are_the_collated_samples(folders, transform):
    pairs = Pairs(*folders, transform)
    one_by_one = DataLoader(
        pairs, 3, seed=0, collate_fn=lambda batch: torch.utils.data.default_collate(batch)
    )
    assert_same(list(DataLoader(pairs, 3, seed=0, num_workers=1)), list(one_by_one))


@pytest.fixture
def stand_in(stand_in):
    """With the quick kernels, as these tests are not about them."""
    stand_in.kernels = torch_kernels.run
    return stand_in


def test_under_transform_on_the_masks_are_the_cpus(gpu, folders):
    pairs = Pairs(*folders, TRAIN)
    loader = DataLoader(pairs, 4, seed=0, device=gpu.device, transform_on="gpu")
    ((images, masks),), ((_, expected),) = list(loader), list(DataLoader(pairs, 4, seed=0))
    assert images.shape == (4, 3, 16, 16) and torch.equal(masks.cpu(), expected)
    assert loader.stats().pictures.mixed == 4


@pytest.mark.parametrize("transform", [None, TRAIN])
@pytest.mark.parametrize("content", [b"\x89PNG", encoded(mask_of(0)[1:], "PNG")], ids=["damaged", "smaller"])
def test_a_bad_mask_is_named(folders, transform, content):
    (folders[1] / "city/2.png").write_bytes(content)
    with pytest.raises(DataError, match=r"masks/city/2\.png"):
        list(DataLoader(Pairs(*folders, transform), 4))


def test_pairs_of_different_sizes_are_no_bad_samples(folders):
    write(folders[0] / "a.jpg", encoded(photo(9, 9)))
    write(folders[1] / "a.png", encoded(photo(9, 9)[..., 0], "PNG"))
    with pytest.raises(RuntimeError, match=r"cannot share a batch.*a\.jpg"):
        list(DataLoader(Pairs(*folders, A.Compose([A.Normalize(0, 1)])), 4, on_error="skip"))


@pytest.mark.parametrize("transform", [None, A.Compose([])])
def test_an_exif_orientation_never_parts_a_pair(tmp_path, transform):
    folders = write_pairs(tmp_path / "images", tmp_path / "masks", orientation=3)
    stored = np.asarray(Image.open(folders[0] / "a.jpg"))
    with pytest.raises(DataError, match=r"a\.jpg and .*a\.png differ in their EXIF orientation"):
        Pairs(*folders, transform)[0]
    turned = stored[::-1, ::-1]
    assert_same(Pairs(*folders, transform, drawn_on="stored")[0], (turned, mask_of(0)[::-1, ::-1]))
    assert_same(Pairs(*folders, transform, drawn_on="upright")[0], (turned, mask_of(0)))
    assert_same(Pairs(*folders, transform, exif_orientation=False)[0], (stored, mask_of(0)))


def test_each_kind_of_transform_is_called_as_it_expects(folders):
    transforms = pytest.importorskip("torchvision.transforms")
    v2 = pytest.importorskip("torchvision.transforms.v2")
    kinds = [
        lambda picture, target: (picture[:, ::-1], target[:, ::-1]),
        lambda **sample: A.RandomHorizontalFlip(1)(**sample),
        A.convert(v2.Compose([v2.ClampBoundingBoxes(), v2.RandomHorizontalFlip(1)])),
        v2.Compose([v2.RandomHorizontalFlip(1), v2.RandomInvert(1), v2.RandomInvert(1)]),
    ]
    for transform in kinds:
        pair = Pairs(*folders, transform)[1]
        assert all(
            np.array_equal(one, other[:, ::-1]) for one, other in zip(pair, Pairs(*folders)[1], strict=True)
        )
    assert np.array_equal(Pairs(*folders, v2.RandomInvert(1))[1][1], mask_of(1))
    with pytest.raises(TypeError, match="take no mask"):
        Pairs(*folders, transforms.RandomHorizontalFlip())


def test_albumentations_is_called_with_keywords(folders, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # or its import asks the network for a newer release
    albumentations = pytest.importorskip("albumentations")
    assert np.array_equal(Pairs(*folders, albumentations.HorizontalFlip(p=1))[1][1], mask_of(1)[:, ::-1])
