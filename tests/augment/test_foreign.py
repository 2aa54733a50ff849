import functools

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from batchwell import augment as A
from batchwell.augment.foreign import OnPIL
from testdata.images import photo


def halved(image):
    width, height = image.size
    return image.crop((0, 0, width // 2, height))


WRITTEN_FOR_PIL = [
    halved,
    lambda image: image.resize((20, 20)),
    lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    lambda image: ImageOps.solarize(image, 128),
    lambda image: ImageEnhance.Color(image).enhance(0.5),
    lambda image: image.crop((0, 0, image.size[0], 9)),
]


@pytest.mark.parametrize("step", WRITTEN_FOR_PIL)
def test_a_step_for_pil_images_is_told_how_to_get_one(step):
    with pytest.raises((TypeError, ValueError), match=r"augment\.OnPIL\(step\)"):
        A.Compose([step])(photo())
    assert np.array_equal(A.Compose([OnPIL(step)])(photo()), step(Image.fromarray(photo())))


def test_other_errors_of_a_step_are_left_alone():
    with pytest.raises(AttributeError, match="permute"):
        A.Compose([lambda image: image.permute(2, 0, 1)])(photo())


def test_functions_of_pillow_and_torchvision_get_a_pil_image():
    functional = pytest.importorskip("torchvision.transforms.functional")
    for step in (ImageOps.invert, functional.invert, functools.partial(ImageOps.solarize, threshold=0)):
        assert np.array_equal(A.Compose([step])(photo()), 255 - photo())
    assert np.array_equal(A.Compose([functional.to_pil_image])(photo()), photo())


def test_timms_steps_get_a_pil_image():
    transforms = pytest.importorskip("timm.data.transforms")
    step = transforms.ResizeKeepRatio(48)
    assert np.array_equal(A.Compose([step])(photo()), step(Image.fromarray(photo())))
