import io

import numpy as np
import pytest
import torch
from PIL import Image

from batchwell import DataError, DataLoader
from batchwell import augment as A
from batchwell.augment.gpu import torch_kernels
from testdata.images import MEAN, STD, encoded, photo
from tests.augment.drawing import run
from tests.augment.targets.scene import SIZE, as_image, call, noise, random_pipeline

MASK = noise()
IMAGE = as_image(MASK)


def test_a_mask_goes_wherever_the_pixels_of_its_image_go():
    for seed in range(150):
        result = call(random_pipeline(seed), seed, image=IMAGE, mask=MASK)
        assert list(result) == ["image", "mask"]
        assert np.array_equal(result["mask"], result["image"][..., 0])


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric"])
def test_so_it_does_under_each_kind_of_padding(mode):
    result = call(A.RandomCrop((50, 66), padding=6, padding_mode=mode), image=IMAGE, mask=MASK)
    assert np.array_equal(result["mask"], result["image"][..., 0])


def test_targets_change_nothing_about_the_image_and_colours_nothing_about_the_mask():
    colours = [A.ColorJitter(0.4, 0.4, 0.4, 0.1), A.GaussianBlur(3), A.RandomSolarize(100, 1)]
    ending = [A.Normalize(MEAN, STD), A.RandomErasing(1)]
    jpeg = encoded(photo(*SIZE))
    for seed in range(20):
        moving = [A.RandomResizedCrop(24), A.RandAugment(), A.TrivialAugmentWide()]
        steps = A.Compose([*moving, *colours, *ending])
        result = call(steps, seed, image=jpeg, mask=MASK)
        assert torch.equal(result["image"], run(steps, jpeg, seed))
        assert np.array_equal(result["mask"], call(A.Compose(moving), seed, image=jpeg, mask=MASK)["mask"])


def test_with_the_image_alone_the_result_stays_the_picture():
    assert A.Resize((4, 5))(image=IMAGE).shape == (4, 5, 3)
    assert A.Resize((4, 5))(image=IMAGE, mask=None)["mask"] is None


def test_a_mask_is_resized_as_by_torchvision_whatever_the_images_interpolation():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    from torchvision import tv_tensors

    for size in ((23, 31), (120, 112), 30):
        expected = v2.Resize(size, v2.InterpolationMode.NEAREST_EXACT)(tv_tensors.Mask(MASK))
        result = A.Resize(size, "bicubic")(image=IMAGE, mask=tv_tensors.Mask(MASK))["mask"]
        assert type(result) is tv_tensors.Mask and torch.equal(result, expected)


@pytest.mark.parametrize("dtype", [bool, np.uint16, np.int32, np.int64, np.float32, ">i2"])
def test_a_mask_keeps_its_type_and_layout(dtype):
    planes = np.stack([MASK % 2, MASK % 3]).astype(dtype)
    forms = [planes[0], planes, planes.transpose(1, 2, 0), planes[:0]]
    for seed in range(8):
        steps = random_pipeline(seed)
        moved = call(steps, seed, image=IMAGE, mask=MASK)["mask"]
        expected = np.stack([moved % 2, moved % 3]).astype(dtype)
        results = [call(steps, seed, image=IMAGE, mask=form)["mask"] for form in forms]
        assert all(
            map(np.array_equal, results, [expected[0], expected, expected.transpose(1, 2, 0), expected[:0]])
        )
        assert all(result.dtype == dtype and result.flags.c_contiguous for result in results)


def test_a_result_is_never_a_view_of_the_callers_mask():
    for step in (A.Compose([]), A.CenterCrop(8), A.RandomHorizontalFlip(0), A.RandomAffine(0)):
        assert not np.shares_memory(step(image=IMAGE, mask=MASK)["mask"], MASK)


def test_a_palette_mask_keeps_its_indices():
    palette = Image.fromarray(MASK)
    palette.putpalette(noise((256, 3)).tobytes())
    files = [io.BytesIO() for _ in range(3)]
    for file, format in zip(files, ("PNG", "TIFF", "BMP"), strict=True):
        palette.save(file, format)
    expected = np.asarray(palette.resize((112, 80), Image.Resampling.NEAREST))
    for mask in (palette, *(file.getvalue() for file in files)):
        assert np.array_equal(A.Resize(80)(image=IMAGE, mask=mask)["mask"], expected)


def test_a_mask_has_a_fill_of_its_own():
    def corner(steps, mask=MASK):
        return call(steps, image=IMAGE, mask=mask)["mask"][0, 0]

    assert corner(A.RandomAffine((45, 45), fill=128)) == 0
    for step in (A.RandomAffine((45, 45), fill=128), A.CenterCrop(99)):
        assert corner(A.Compose([step], mask_fill=255)) == 255
        assert corner(A.Compose([step], mask_fill=-100), MASK.astype(int)) == -100
        assert corner(A.Compose([A.Compose([A.RandomApply([step], 1)])], mask_fill=255)) == 255
        assert corner(A.Compose([A.Compose([], mask_fill=7), step], mask_fill=255)) == 255
        assert corner(A.Compose([A.Compose([step], mask_fill=7)], mask_fill=255)) == 7
    assert corner(A.Compose([A.RandomAffine((45, 45), mask_fill=9)], mask_fill=255)) == 9
    twice = A.Compose(
        [A.Compose([A.CenterCrop((42, 58))], mask_fill=251), A.CenterCrop((44, 60))], mask_fill=252
    )
    assert twice(image=IMAGE, mask=MASK)["mask"].diagonal()[:3].tolist() == [252, 251, MASK[0, 0]]


def test_each_view_has_its_own_targets():
    inner = A.Views([random_pipeline(2), A.Views(random_pipeline(3), 2)])
    first, (second, third) = call(A.Compose([A.RandomHorizontalFlip(1), inner]), image=IMAGE, mask=MASK)
    assert all(np.array_equal(view["mask"], view["image"][..., 0]) for view in (first, second, third))
    assert not np.array_equal(second["mask"], third["mask"])


class Scenes(torch.utils.data.Dataset):
    """Its second call is given what the first has returned, which under `transform_on` is a placeholder."""

    first = A.Compose([A.RandomResizedCrop(24), A.RandomAffine(30)], mask_fill=255)
    second = A.Compose([A.RandomHorizontalFlip(), A.Normalize(MEAN, STD)])

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.second(**self.first(image=IMAGE, mask=MASK, keypoints=np.array([[20.0, 20.0]])))


@pytest.fixture
def stand_in(stand_in):
    """With the quick kernels, as these tests are not about them."""
    stand_in.kernels = torch_kernels.run
    return stand_in


@pytest.mark.parametrize("mode", ["gpu", "auto"])
def test_under_transform_on_targets_are_those_of_the_cpu(gpu, mode):
    loader = DataLoader(Scenes(), 4, seed=0, device=gpu.device, transform_on=mode)
    (batch,), (expected,) = list(loader), list(DataLoader(Scenes(), 4, seed=0))
    assert loader.stats().pictures.mixed == 4
    assert all(torch.equal(batch[key].cpu(), expected[key]) for key in ("mask", "keypoints"))
    assert (batch["image"].cpu() - expected["image"]).abs().mean() < 0.01


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"mask": MASK[:-1]}, DataError, "the mask is 56 x 39 pixels, but the image is 56 x 40"),
        ({"mask": MASK.T}, DataError, "40 x 56"),
        ({"mask": MASK[None, None]}, ValueError, r"\(1, 1, 40, 56\)"),
        ({"masks": MASK}, ValueError, "objects x height x width"),
        ({"mask": b"no picture"}, DataError, "the mask: not an image"),
        ({"mask": MASK.astype(str)}, TypeError, "must hold numbers"),
        ({"mask": MASK > 0}, ValueError, "mask_fill=255 does not fit a mask of bool"),
        ({"bboxes": [[0, 0, 5, 5]]}, TypeError, "not 'bboxes'"),
        ({"mask": MASK, "drawn_on": "top"}, ValueError, "drawn_on must be"),
    ],
)
def test_what_is_no_mask_of_the_image_is_refused(keywords, error, message):
    with pytest.raises(error, match=message):
        A.Compose([A.RandomHorizontalFlip(0)], mask_fill=255)(image=IMAGE, **keywords)
