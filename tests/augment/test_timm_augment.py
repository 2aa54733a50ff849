import random

import numpy as np
import pytest
from PIL import Image

from batchwell import augment as A
from batchwell.augment.timm_augment import TimmOperation
from testdata.images import photo
from tests.augment.drawing import assert_same_distribution, difference, draws, run, seeded
from tests.augment.test_rand_augment import assert_same_outcomes

timm = pytest.importorskip("timm.data.auto_augment")
IMAGE = photo(37, 50) // 8 * 7 + 9  # with room for auto-contrast
EXACT = ("Posterize", "Solarize", "Invert", "Equalize")


@pytest.mark.parametrize("name", sorted(set(timm.NAME_TO_OP) - {"GaussianBlurRand"}))
def test_each_operation_matches_timm(name):
    random.seed(0)
    for magnitude, resample in (0, 2), (2.7, 3), (5, 0), (8.9, 2), (10, 3), (14, 3):
        options = {"interpolation": resample, "magnitude_max": 14, "translate_const": 21}
        ours = TimmOperation(name, 1, magnitude, fill=(124, 116, 104), **options)
        theirs = timm.AugmentOp(name, 1, magnitude, {"img_mean": (124, 116, 104), **options})
        levels = 1
        if name.startswith(EXACT):
            levels = 0
        assert_same_outcomes(
            [run(ours, IMAGE, seed) for seed in range(6)],
            [theirs(Image.fromarray(IMAGE)) for _ in range(12)],
            levels,
            share_beyond=0.03 if name.startswith(("Shear", "Translate")) and resample == 0 else 0,
        )


@pytest.mark.parametrize(
    "config",
    [
        "rand",
        "rand-m9-mstd0.5-inc1",
        "rand-m7-n4-mstd101-p1.0-inc0",
        "rand-m15-mmax20-n1",
        "rand-tweights",
        "rand-t3a",
        "rand-m6-t3aw",
    ],
)
def test_a_string_means_what_it_means_to_timm(config):
    ours, theirs = A.RandAugment.from_timm(config), timm.rand_augment_transform(config)
    assert ours.num_ops == theirs.num_layers and (ours.weights is None) == (theirs.choice_weights is None)
    assert {
        each.name: (each.p, each.magnitude, each.magnitude_std, each.magnitude_max, each.fill * 3)
        for each in ours.operations
    } == {
        each.name: (each.prob, each.magnitude, each.magnitude_std, each.magnitude_max or 10, (128,) * 3)
        for each in theirs.ops
    }
    if ours.weights:
        assert dict(zip((each.name for each in ours.operations), ours.weights, strict=True)) == pytest.approx(
            dict(zip((each.name for each in theirs.ops), theirs.choice_weights, strict=True))
        )
        with seeded(0):
            assert all(len(set(ours._draw())) == 2 for _ in range(100))


@pytest.mark.parametrize("magnitude_std", [0.5, 4, float("inf")])
def test_magnitudes_and_signs_are_drawn_as_timm_draws_them(magnitude_std):
    theirs = timm.AugmentOp("ColorIncreasing", 0.7, 9, {"magnitude_std": magnitude_std})
    theirs.aug_fn = lambda image, factor, **options: factor
    ours = draws(TimmOperation("ColorIncreasing", 0.7, 9, magnitude_std=magnitude_std), (2, 2, 3))
    random.seed(0)
    factors = [1 + sum(each.amount for each in operations) for operations in ours]
    assert_same_distribution(factors, [theirs(1) for _ in ours])


@pytest.mark.parametrize(
    ("config", "names"),
    [("rand-m9-mstd0.5-inc1", None), ("rand-t3aw", None), ("rand-n1", ["GaussianBlurRand"])],
)
def test_whole_policies_change_a_picture_as_timms_do(config, names):
    hparams = {"img_mean": (124, 116, 104), "translate_const": 100}
    ours, theirs = (
        A.RandAugment.from_timm(config, hparams),
        timm.rand_augment_transform(config, hparams, names),
    )
    if names:
        ours.operations = [TimmOperation(name) for name in names]
    image = IMAGE[:20, :24]

    def summary(result):
        return (
            np.mean(result).round(),
            difference(result, image).mean().round(),
            np.diff(np.array(result, float), axis=0).std().round(),
        )

    random.seed(0)
    np.random.seed(0)
    with seeded(0):
        assert_same_distribution(
            [summary(ours(image)) for _ in range(800)],
            [summary(theirs(Image.fromarray(image))) for _ in range(800)],
        )


@pytest.mark.parametrize("config", ["augmix-m3", "original", "rand-m9.5", "rand-x1", "rand-tother", "rand-m"])
def test_a_string_that_is_not_understood_is_refused(config):
    with pytest.raises(ValueError, match="is not like"):
        A.RandAugment.from_timm(config)
