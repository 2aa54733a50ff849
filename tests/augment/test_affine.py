import numpy as np
import pytest
import torch
from PIL import Image

from batchwell import augment as A
from testdata.images import photo
from tests.augment.drawing import (
    as_pixels,
    as_tensor,
    assert_same_distribution,
    difference,
    draws,
    run,
    seeded,
)

v2 = pytest.importorskip("torchvision.transforms.v2")
IMAGE = photo(45, 62)
OPTIONS = {"degrees": 170, "translate": (0.2, 0.1), "scale": (0.6, 1.7), "shear": (-20, 30, -15, 10)}


def drawn(step, seed):
    with seeded(seed):
        angle, shift, zoom, shears = step._draw(*IMAGE.shape[:2])
    return angle, list(shift), zoom, list(shears)


@pytest.mark.parametrize("center", [None, [7, 30.5]])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_affine_is_within_a_level_of_torchvision_on_pil_images(mode, center):
    mode = v2.InterpolationMode(mode)
    for image, fill in (IMAGE, (1, 200, 90)), (IMAGE[..., 0], 77), (IMAGE[:1, :2], 0):
        step = A.RandomAffine(**OPTIONS, interpolation=mode, fill=fill, center=center)
        for seed in range(8):
            with seeded(seed):
                parameters = step._draw(*image.shape[:2])
            theirs = v2.functional.affine(Image.fromarray(image), *parameters, mode, fill, center)
            # A point on the line between two pixels, or on the picture's edge, may go either way.
            assert (difference(run(step, image, seed), theirs) > 1).mean() < 0.003


def test_affine_is_within_a_level_of_torchvision_on_tensors_away_from_the_edge():
    step, mode = A.RandomAffine(**OPTIONS, interpolation="bilinear"), v2.InterpolationMode.BILINEAR
    for seed in range(5):
        theirs = as_pixels(v2.functional.affine(as_tensor(IMAGE), *drawn(step, seed), mode))
        inside = as_pixels(v2.functional.affine(torch.ones(3, 45, 62), *drawn(step, seed), mode)) > 0.9999
        assert difference(run(step, IMAGE, seed), theirs)[inside].max() <= 1


@pytest.mark.parametrize(
    "options", [OPTIONS, {"degrees": (5, 20), "shear": 9}, {"degrees": 0, "shear": (1, 4)}]
)
def test_affine_is_drawn_as_torchvision_draws_it(options):
    ours, theirs, image = A.RandomAffine(**options), v2.RandomAffine(**options), as_tensor(IMAGE)
    torch.manual_seed(0)
    with seeded(0):
        assert_same_distribution(
            [np.hstack(ours._draw(45, 62)) for _ in range(1500)],
            [np.hstack(list(theirs.make_params([image]).values())) for _ in range(1500)],
        )


def test_random_interpolation_is_bilinear_or_bicubic():
    resize = A.RandomResizedCrop(9, interpolation="random")
    for step in resize, A.RandomAffine(30, interpolation="random"):
        names = [operations[-1].interpolation[:7] for operations in draws(step, (40, 40), 600)]
        assert 250 < names.count("bicubic") == 600 - names.count("bilinea") < 350


def test_torchvisions_dict_gives_the_picture_and_the_mask_their_own_fills():
    from torchvision import tv_tensors

    for fill, expected in [
        ({tv_tensors.Image: (1, 2, 3), tv_tensors.Mask: 255}, ((1, 2, 3), 255)),
        ({tv_tensors.Mask: 255, "others": 7}, ((7, 7, 7), 255)),
        ({Image.Image: 9}, ((9, 9, 9), None)),
        (None, ((0, 0, 0), None)),
    ]:
        [(warp,)] = draws(A.RandomAffine(30, fill=fill), (4, 4, 3), 1)
        assert (warp.fill, warp.mask_fill) == expected


def test_trivial_augment_has_torchvisions_outcomes_and_their_chances():
    """With three bins there are few enough outcomes to list."""
    theirs, image = v2.TrivialAugmentWide(3, v2.InterpolationMode.BICUBIC, fill=40), Image.fromarray(IMAGE)
    outcomes, chances = [], []
    for name, (magnitudes_for, is_signed) in theirs._AUGMENTATION_SPACE.items():
        magnitudes = magnitudes_for(3, 45, 62)
        magnitudes = [0.0] if magnitudes is None else magnitudes.tolist()
        magnitudes += [-magnitude for magnitude in magnitudes if is_signed]
        for magnitude in magnitudes:
            apply = theirs._apply_image_or_video_transform
            outcomes.append(
                np.array(apply(image, name, magnitude, theirs.interpolation, theirs._fill), np.int16)
            )
            chances.append(1 / 14 / len(magnitudes))
    outcomes, step = np.array(outcomes), A.TrivialAugmentWide(3, "bicubic", fill=40)

    def first_like(result):
        is_like = (np.abs(outcomes - result) > 2).mean((1, 2, 3)) < 0.02
        assert is_like.any()
        return is_like.argmax()

    with seeded(0):
        results = [step(IMAGE).tobytes() for _ in range(3000)]
    kinds = {each: first_like(np.frombuffer(each, np.uint8).reshape(IMAGE.shape)) for each in set(results)}
    counts = np.bincount([kinds[each] for each in results], minlength=len(outcomes))
    expected = 3000 * np.bincount([first_like(each) for each in outcomes], chances, len(outcomes))
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


@pytest.mark.parametrize(
    "options",
    [
        {"degrees": -1},
        {"translate": 0.1},
        {"translate": (2, 0)},
        {"scale": (0, 1)},
        {"shear": (1, 2, 3)},
        {"center": (1,)},
        {"fill": 256},
        {"interpolation": Image.Resampling.LANCZOS},
    ],
)
def test_wrong_arguments_are_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        A.RandomAffine(**{"degrees": 0, **options})
