"""RandomCrop, the vertical flip, and the arguments of torchvision's resizes."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from batchwell import augment as A
from testdata.images import photo
from tests.augment.drawing import as_pixels, as_tensor, difference, planned, run, seeded

v2 = pytest.importorskip("torchvision.transforms.v2")
TINY = np.random.default_rng(0).integers(1, 256, (4, 5, 3), np.uint8)


@pytest.mark.parametrize(
    "options",
    [
        {"size": (2, 3)},
        {"size": (4, 5), "padding": 1, "fill": (1, 2, 3)},
        {"size": 2, "padding": (3, 0, 0, 2)},  # some crops hold padding alone
        {"size": (6, 3), "pad_if_needed": True, "fill": 9},
        {"size": 7, "padding": (0, 1), "pad_if_needed": True, "padding_mode": "edge"},
        {"size": 5, "padding": 2, "padding_mode": "reflect"},
        {"size": 5, "padding": [2], "padding_mode": "symmetric"},
    ],
)
def test_random_crop_has_torchvisions_outcomes_and_their_chances(options):
    ours, theirs = A.RandomCrop(**options), v2.RandomCrop(**options)
    torch.manual_seed(0)
    with seeded(0):
        results = [ours(TINY) for _ in range(400)] + [as_pixels(theirs(as_tensor(TINY))) for _ in range(400)]
    kinds = np.unique(results, axis=0, return_inverse=True)[1].ravel()
    found, expected = (np.bincount(half, minlength=kinds.max() + 1) for half in kinds.reshape(2, -1))
    assert found.all() and expected.all() and (abs(found - expected) < 4 * np.sqrt(found + expected)).all()


def test_a_padded_crop_of_a_jpeg_decodes_only_what_shows():
    file = io.BytesIO()
    Image.fromarray(photo()).save(file, "JPEG")
    steps = [A.RandomCrop(40, padding=20, fill=5), A.RandomVerticalFlip(), A.GaussianBlur(3)]
    for seed in range(10):
        assert max(planned(steps, file.getvalue(), seed).source.shape) <= 40
        fused = run(A.Compose(steps), file.getvalue(), seed)
        assert np.array_equal(fused, run(A.Compose(steps), np.array(Image.open(file)), seed))


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_crop_after_a_resize_and_flips_equals_the_steps_one_by_one(orientation):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(photo()).save(file, "JPEG", exif=exif)
    generator = np.random.default_rng(0)
    for seed in range(60):
        size = generator.integers(1, 200, 2)
        resize = A.Resize(size, ["nearest", "bilinear", "bicubic"][seed % 3], antialias=seed % 4 > 0)
        crop = A.RandomCrop(generator.integers(1, size + 1), pad_if_needed=True)
        steps = [resize, A.RandomHorizontalFlip(), A.RandomVerticalFlip(), crop][seed % 5 == 0 :]
        singly = file.getvalue()
        with seeded(seed):
            for step in steps:
                singly = step(singly)
        assert np.array_equal(run(A.Compose(steps), file.getvalue(), seed), singly)


def test_a_crop_larger_than_the_picture_says_what_to_do():
    with pytest.raises(ValueError, match=r"\(9, 9\) out of \(4, 5\).*pad_if_needed"):
        A.RandomCrop(9)(TINY)


def test_a_vertical_flip_can_be_resized_and_normalized():
    after = [A.Resize(30), A.Normalize(0.5, 0.5)]
    assert np.array_equal(A.RandomVerticalFlip(1)(TINY), TINY[::-1])
    assert torch.equal(
        A.Compose([A.RandomVerticalFlip(1), *after])(photo()), A.Compose(after)(photo()[::-1].copy())
    )


@pytest.mark.parametrize(("size", "max_size"), [(20, 25), (20, 90), (None, 33), ([7], 8)])
def test_max_size_gives_torchvisions_sizes(size, max_size):
    for shape in (30, 50), (71, 19), (40, 40):
        theirs = v2.Resize(size, max_size=max_size)(torch.zeros(1, *shape))
        assert A.Resize(size, max_size=max_size)(np.zeros(shape, np.uint8)).shape == theirs.shape[1:]


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
def test_antialias_means_what_it_means_for_torchvisions_tensors(mode, antialias):
    options = {"interpolation": v2.InterpolationMode(mode), "antialias": antialias}
    for image in photo(41, 57), TINY, TINY[:1, :2]:
        for size in (9, 13), (60, 31), (41, 100):
            theirs = v2.Resize(size, **options)(as_tensor(image).float()).clamp(0, 255)
            assert difference(A.Resize(size, **options)(image), as_pixels(theirs)).max() < 0.51


def test_bicubic_differs_from_pillows_only_where_that_clips_between_its_passes():
    stark = np.where(photo() > 128, 255, 0).astype(np.uint8)
    resize, theirs = A.Resize((70, 150), "bicubic"), v2.Resize((70, 150), Image.BICUBIC)
    assert difference(resize(stark), as_pixels(theirs(as_tensor(stark).float()).clamp(0, 255))).max() < 0.51
    dull = stark // 2 + 64  # whose overshoot stays within the levels
    assert difference(resize(dull), theirs(Image.fromarray(dull))).max() <= 1


def test_nearest_differs_from_pillows_only_at_ties():
    for old, new in (250, 224), (240, 100), (96, 256), (37, 36):
        ramp = np.arange(old, dtype=np.uint8)[None]
        theirs = Image.fromarray(ramp).resize((new, 1), Image.NEAREST)
        is_tie = (2 * np.arange(new) + 1) * old % (2 * new) == 0
        assert (difference(A.Resize((1, new), "nearest")(ramp), theirs) <= is_tie).all()


def test_slips_in_porting_a_pipeline_say_what_to_do():
    with pytest.raises(TypeError, match="Leave out ToTensor"):
        A.Compose([A.Resize(4), v2.ToImage(), A.Normalize(0, 1)])(TINY)
    with pytest.raises(TypeError, match="mask=mask"):
        A.Resize(4)(TINY, TINY)


def test_pillows_constants_name_interpolations():
    names = [A.Resize(8, each).interpolation for each in (Image.NEAREST, Image.Resampling.BILINEAR, 3)]
    assert names == ["nearest", "bilinear", "bicubic"]
    assert A.Resize(8, (Image.BILINEAR, Image.BICUBIC)).interpolation == "random"
