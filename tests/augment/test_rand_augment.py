import collections
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

from batchwell import augment as A
from batchwell.augment.policies import POLICIES
from testdata.images import photo
from tests.augment.drawing import difference, run, seeded

NAMES = list(POLICIES["torchvision"].operations)
WARPS = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
IMAGE = photo(75, 110)
MAGNITUDES = (0, 4, 9, 17, 30)


def only(name, magnitude=30, **options):
    return A.RandAugment(1, magnitude, excluded=set(NAMES) - {name}, **options)


def outcomes(transform, image=IMAGE):
    """Each distinct result: two where the sign is drawn."""
    return list({(result := run(transform, image, seed)).tobytes(): result for seed in range(6)}.values())


def assert_same_outcomes(ours, theirs, levels, share_beyond=0.0):
    """Each result of either is, but for a share of its values, within `levels` of one of the other."""
    beyond = np.array([[(difference(our, their) > levels).mean() for their in theirs] for our in ours])
    assert max(beyond.min(0).max(), beyond.min(1).max()) <= share_beyond


@pytest.mark.parametrize(
    ("name", "interpolation"),
    [*((name, "nearest") for name in NAMES), *((name, "bilinear") for name in WARPS)],
)
def test_each_operation_matches_torchvision(name, interpolation):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    their_name = name.title().replace("_", "")
    # At even magnitudes solarize's threshold is a whole level, and torchvision's two backends disagree on it.
    for magnitude in {"posterize": range(31), "solarize": (0, *range(1, 31, 2), 30)}.get(name, MAGNITUDES):
        theirs = v2.RandAugment(1, magnitude, interpolation=v2.InterpolationMode(interpolation))
        theirs._AUGMENTATION_SPACE = {their_name: theirs._AUGMENTATION_SPACE[their_name]}
        torch.manual_seed(0)
        expected = [theirs(torch.from_numpy(IMAGE).permute(2, 0, 1)).permute(1, 2, 0) for _ in range(6)]
        ours = outcomes(only(name, magnitude, interpolation=interpolation))
        if name in WARPS and interpolation == "nearest":  # a point halfway between pixels may go either way
            assert_same_outcomes(ours, expected, 0, 0.025)
        else:
            assert_same_outcomes(ours, expected, 0 if name in ("posterize", "solarize", "equalize") else 1)


def test_colour_operations_are_within_two_levels_of_torchvision_on_pil_images():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    for name in set(NAMES) - set(WARPS):
        theirs, their_name = v2.RandAugment(1, 21), name.title().replace("_", "")
        theirs._AUGMENTATION_SPACE = {their_name: theirs._AUGMENTATION_SPACE[their_name]}
        torch.manual_seed(0)
        assert_same_outcomes(outcomes(only(name, 21)), [theirs(Image.fromarray(IMAGE)) for _ in range(6)], 2)


@pytest.mark.parametrize(
    ("name", "variant"),
    [*((name, "dali") for name in NAMES), *((name, "dali-non-monotonic") for name in NAMES[6:12])],
)
def test_each_operation_matches_dali(name, variant):
    dali = pytest.importorskip("nvidia.dali")
    from nvidia.dali.auto_aug import rand_augment as module

    suite = (
        module.get_rand_augment_suite if variant == "dali" else module.get_rand_augment_non_monotonic_suite
    )
    operation = [each for each in suite() if each.name == name]

    @dali.pipeline_def(batch_size=8, num_threads=1, device_id=None, enable_conditionals=True)
    def theirs():
        image = dali.fn.external_source(lambda: [IMAGE] * 8, layout="HWC")
        return tuple(module.apply_rand_augment(operation, image, 1, each, seed=3) for each in MAGNITUDES)

    with warnings.catch_warnings(record=True):
        pipeline = theirs()
        batches = pipeline.run()
    for magnitude, batch in zip(MAGNITUDES, batches, strict=True):
        expected = [np.array(image) for image in batch]
        assert_same_outcomes(outcomes(only(name, magnitude, variant=variant)), expected, 1)


def test_operations_and_signs_are_drawn_uniformly():
    with seeded(0):
        draws = [
            A.RandAugment(3, excluded=["Rotate", "auto_contrast"])._draw(np.random.default_rng(seed))
            for seed in range(2000)
        ]
    counts = collections.Counter(name for choices in draws for name, _ in choices)
    assert set(counts) == set(NAMES) - {"rotate", "auto_contrast"}
    assert min(counts.values()) > 420 and max(counts.values()) < 580
    assert (
        0.42 < np.mean([negated for choices in draws for name, negated in choices if name == "color"]) < 0.58
    )


@pytest.mark.parametrize("variant", ["torchvision", "dali"])
@pytest.mark.parametrize(
    ("options", "x", "y"),
    [
        ({"max_translate_rel": 0.25}, 20, 10),
        ({"max_translate_rel": (0.1, 0.5)}, 8, 20),
        ({"max_translate_abs": 7}, 7, 7),
        ({"max_translate_abs": (3, 0)}, 3, 0),
    ],
)
def test_translation_limits_refer_to_the_image_that_enters(variant, options, x, y):
    for name, axis, shift in (("translate_x", 0, x), ("translate_y", 1, y)):
        steps = [A.Resize((40, 80)), only(name, variant=variant, fill=(1, 2, 3), **options)]
        for result in outcomes(A.Compose(steps)):
            assert (result == (1, 2, 3)).all(2).all(axis).sum() == shift


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("variant", POLICIES)
@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 300, 3), (300, 1, 3), (2, 2), (3, 5, 1)])
def test_every_operation_works_at_every_magnitude_on_tiny_and_thin_images(variant, shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for name in NAMES:
        for magnitude in range(31):
            result = run(only(name, magnitude, variant=variant), image, magnitude)
            assert result.shape == shape and result.dtype == np.uint8


@pytest.mark.parametrize("variant", ["torchvision", "dali"])
@pytest.mark.parametrize("shape", [(900, 1100, 3), (2, 70_000, 3)])
def test_every_operation_keeps_a_large_grey_image_grey(variant, shape):
    image = np.full(shape, 128, np.uint8)
    for name in set(NAMES) - {"brightness", "solarize"}:
        assert np.abs(run(only(name, variant=variant, fill=128), image).astype(np.int16) - 128).max() <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variant": "timm"}, "torchvision, dali"),
        ({"magnitude": 31}, "0 to 30"),
        ({"num_ops": -1}, "negative"),
        ({"excluded": ["blur"]}, "blur.*shear_x"),
        ({"excluded": NAMES}, "every operation"),
        ({"max_translate_rel": 0.1, "max_translate_abs": 5}, "not both"),
        ({"max_translate_rel": 100}, "0 to 1"),
        ({"fill": 0.5}, "integers"),
        ({"interpolation": "lanczos"}, "nearest, bilinear"),
    ],
)
def test_wrong_arguments_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        A.RandAugment(**options)
