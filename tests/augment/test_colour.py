import collections
import functools

import numpy as np
import pytest
import torch
from PIL import Image

from batchwell import augment as A
from batchwell.augment.cpu.execution import result_of
from batchwell.augment.plan import Plan
from testdata.images import photo
from tests.augment.drawing import (
    as_pixels,
    as_tensor,
    assert_same_distribution,
    difference,
    draws,
    planned,
    run,
)

v2 = pytest.importorskip("torchvision.transforms.v2")
F = v2.functional
NOISE = np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8)  # more than one block of the loop
IMAGES = [photo(45, 61), NOISE, NOISE[..., :1].copy()]
ADJUST = {
    "brightness": F.adjust_brightness,
    "contrast": F.adjust_contrast,
    "color": F.adjust_saturation,
    "hue": F.adjust_hue,
}


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
@pytest.mark.parametrize("factor", [0.0, 0.3, 0.95, 1.4, 1.9])
def test_each_factor_is_within_a_level_of_torchvision(name, factor):
    jitter, adjust = A.ColorJitter(**{name: (factor, factor)}), getattr(F, "adjust_" + name)
    for image in IMAGES:
        assert difference(jitter(image), as_pixels(adjust(as_tensor(image), factor))).max() <= 1
    assert difference(jitter(NOISE), adjust(Image.fromarray(NOISE), factor)).max() <= 1


@pytest.mark.parametrize("hue", [-0.5, -0.31, -0.1, -1e-9, 0.02, 1 / 6, 0.4, 0.5])
def test_hue_is_within_a_level_of_torchvision(hue):
    primaries = np.array(np.meshgrid(*[[0, 1, 128, 254, 255]] * 3), np.uint8).reshape(3, 5, 25).T
    for image in [*IMAGES, primaries]:
        theirs = as_pixels(F.adjust_hue(as_tensor(image), hue))
        assert difference(A.ColorJitter(hue=(hue, hue))(image), theirs).max() <= 1


def test_a_whole_jitter_is_close_to_torchvisions_with_the_same_draws():
    for seed in range(12):
        plan, theirs = planned([A.ColorJitter(0.4, 0.4, 0.4, 0.1)], NOISE, seed), as_tensor(NOISE)
        for kernel, amount, _ in plan.operations:
            theirs = ADJUST[kernel](theirs, amount + (kernel != "hue"))
        error = difference(result_of(plan), as_pixels(theirs))
        assert len(plan.operations) == 4 and error.max() <= 5 and error.mean() < 0.5


def test_colour_steps_in_one_pass_equal_the_same_steps_one_by_one():
    steps = [A.ColorJitter(0.8, 0.8, 0.8, 0.5), A.RandomSolarize(99), A.RandAugment(), A.RandomGrayscale(0.3)]
    for seed in range(20):
        plan = planned(steps, NOISE, seed)
        singly = functools.reduce(
            lambda image, op: result_of(Plan.of(image).then(op)), plan.operations, NOISE
        )
        assert np.array_equal(result_of(plan), singly)


def test_jitter_is_drawn_as_torchvision_draws_it():
    options = 1.5, (0.5, 0.7), 0.2, 0.1
    drawn = draws(A.ColorJitter(*options), (2, 2, 3))
    amounts = [{each.kernel: each.amount for each in operations} for operations in drawn]
    torch.manual_seed(0)
    theirs = [list(v2.ColorJitter(*options).make_params([]).values())[1:] for _ in drawn]
    assert_same_distribution([[each[name] + (name != "hue") for name in ADJUST] for each in amounts], theirs)
    orders = collections.Counter(tuple(each) for each in amounts)
    assert len(orders) == 24 and min(orders.values()) > 35


def test_grey_and_solarize_match_torchvision():
    for image in IMAGES:
        theirs = v2.RandomGrayscale(1)(as_tensor(image))
        assert difference(A.RandomGrayscale(1)(image), as_pixels(theirs)).max() <= 1
        for threshold in (0, 1, 127.5, 128, 255):
            theirs = v2.RandomSolarize(threshold, 1)(as_tensor(image))
            assert np.array_equal(A.RandomSolarize(threshold, 1)(image), as_pixels(theirs))
    assert (
        difference(A.RandomGrayscale(1)(NOISE), v2.RandomGrayscale(1)(Image.fromarray(NOISE))).mean() < 0.01
    )


@pytest.mark.parametrize(
    ("step", "p"), [(A.RandomGrayscale(), 0.1), (A.RandomSolarize(9), 0.5), (A.RandomVerticalFlip(0.8), 0.8)]
)
def test_steps_are_as_frequent_as_asked(step, p):
    assert abs(np.mean([len(operations) for operations in draws(step, (2, 2, 3))]) - p) < 0.04


@pytest.mark.parametrize("kernel_size", [1, 3, (9, 5), 23])
@pytest.mark.parametrize("sigma", [0.01, 0.1, 0.7, 2, 30])
def test_blur_is_within_a_level_of_torchvision(kernel_size, sigma):
    for image in IMAGES:
        theirs = as_pixels(v2.GaussianBlur(kernel_size, sigma)(as_tensor(image)))
        error = difference(A.GaussianBlur(kernel_size, sigma)(image), theirs)
        assert error.max() <= 1 and error.mean() < 0.01


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (2, 3), (7, 2)])
def test_a_picture_smaller_than_the_blur_is_mirrored_again_and_again(shape):
    image = NOISE[: shape[0], : shape[1]]
    padded = np.pad(image, [(11, 11), (11, 11), (0, 0)], "reflect")
    theirs = as_pixels(v2.GaussianBlur(23, 4)(as_tensor(padded)))[11:-11, 11:-11]
    assert difference(A.GaussianBlur(23, 4)(image), theirs).max() <= 1


def test_sigma_is_drawn_as_torchvision_draws_it():
    ours = [(-0.5 / np.log(blur.decay)) ** 0.5 for (blur,) in draws(A.GaussianBlur(23), (2, 2))]
    torch.manual_seed(0)
    assert_same_distribution(ours, [v2.GaussianBlur(23).make_params([])["sigma"][0] for _ in ours])


@pytest.mark.parametrize("step", [A.ColorJitter(0.1), A.RandomGrayscale(0), A.RandomSolarize(9, 0)])
def test_an_alpha_channel_is_refused_whatever_is_drawn(step):
    with pytest.raises(ValueError, match="grey or RGB"):
        run(step, np.zeros((2, 2, 4), np.uint8))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: A.ColorJitter(-0.1), "brightness must not be negative"),
        (lambda: A.ColorJitter(contrast=(2, 1)), "contrast"),
        (lambda: A.ColorJitter(saturation=float("nan")), "saturation"),
        (lambda: A.ColorJitter(hue=0.6), "hue.*-0.5 to 0.5"),
        (lambda: A.RandomSolarize(0.5), "multiply 0.5 by 255"),
        (lambda: A.RandomGrayscale(2), "between 0 and 1"),
        (lambda: A.GaussianBlur(4), "odd"),
        (lambda: A.GaussianBlur(3, 0), "sigma must be above 0"),
    ],
)
def test_wrong_arguments_are_refused_at_once(make, message):
    with pytest.raises(ValueError, match=message):
        make()
