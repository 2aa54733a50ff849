import numpy as np
import pytest
import torch

from batchwell import augment as A
from tests.augment.targets.scene import BOXES, LABELS, as_image, call, scene_mask

transforms = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")

MASK = scene_mask()
IMAGE = as_image(MASK)
SAMPLE = {"image": IMAGE, "mask": MASK, "boxes": BOXES, "labels": ["a", "b", "c"]}
FLIP = A.RandomHorizontalFlip(1)


class OwnCall(A.Resize):
    def __call__(self, image):
        return super().__call__(image)


@pytest.mark.parametrize(
    "step", [np.flipud, lambda image: image, transforms.RandomRotation(9), OwnCall(9), A.OnPIL(lambda x: x)]
)
def test_a_step_that_might_move_the_image_alone_is_refused(step):
    with pytest.raises(TypeError, match=r"might part that from its mask\. .*ImageOnly"):
        A.Compose([FLIP, A.RandomApply([step], 1)])(image=IMAGE, mask=MASK)


def test_a_step_that_moves_no_pixel_is_passed_by():
    for invert in (A.ImageOnly(np.invert), transforms.RandomInvert(1), v2.Compose([v2.RandomInvert(1)])):
        result = A.Compose([FLIP, invert, A.RandomVerticalFlip(1)])(image=IMAGE, mask=MASK)
        assert np.array_equal(result["mask"], MASK[::-1, ::-1])
        assert np.array_equal(result["image"], ~IMAGE[::-1, ::-1])
    on_tensors = [FLIP, transforms.ToTensor(), A.ImageOnly(torch.neg), A.RandomErasing(1, value=5)]
    result = call(A.Compose(on_tensors, mask_fill=255), image=IMAGE, mask=MASK)
    assert result["image"].max() == 5 and np.array_equal(result["mask"], MASK[:, ::-1])
    with pytest.raises(ValueError, match="changed the image's size"):
        A.Compose([A.ImageOnly(lambda image: image[1:])])(image=IMAGE, mask=MASK)


def test_torchvisions_v2_steps_move_the_targets_themselves():
    sample = {
        **SAMPLE,
        "keypoints": np.c_[BOXES[:, :2] + 1, LABELS][:, None],
        "masks": LABELS[:, None, None] == MASK,
    }
    theirs = [v2.CenterCrop((16, 20)), v2.SanitizeBoundingBoxes()]
    expected = A.Compose([FLIP, A.CenterCrop((16, 20)), FLIP])(**sample)
    for middle in (theirs[:1], theirs, [v2.Compose(theirs)]):
        result = A.Compose([FLIP, *middle, FLIP])(**sample)
        assert result["labels"] == ["b"] and all(np.array_equal(result[key], expected[key]) for key in sample)


def test_the_masks_fill_holds_in_torchvisions_steps_too():
    def corners(step):
        result = A.Compose([step], mask_fill=255)(image=IMAGE, mask=MASK, masks=MASK[None])
        assert set(np.unique(result["mask"])) >= {0, 2}
        return result["mask"][0, 0], result["masks"][0, 0, 0]

    for step in (
        v2.RandomRotation((45, 45), fill=9),
        v2.Compose([v2.Pad(2), v2.RandomInvert()]),
        v2.CenterCrop(70),
    ):
        assert corners(step) == (255, 0)
    assert corners(v2.Pad(2, fill={tv_tensors.Mask: 7, "others": 0})) == (7, 7)


def test_a_function_of_the_same_keys_is_given_them():
    def transposed(image, mask, boxes, labels):
        return {
            "image": image.swapaxes(0, 1),
            "mask": mask.T,
            "boxes": boxes[:, [1, 0, 3, 2]],
            "labels": labels,
        }

    result = A.Compose([FLIP, transposed, A.RandomVerticalFlip(1)])(**SAMPLE)
    assert np.array_equal(result["mask"], MASK.T) and np.array_equal(result["image"][..., 0], MASK.T)
    assert np.array_equal(result["boxes"], BOXES[:, [1, 0, 3, 2]])
    with pytest.raises(TypeError, match="must return a dict"):
        A.Compose([lambda image, **others: image])(**SAMPLE)


def test_a_subclass_may_still_have_keywords_of_its_own():
    class Scaled(A.Compose):
        def __call__(self, image, mask=1, strength=1):
            return super().__call__(image=image) * mask * strength

    assert np.array_equal(Scaled([FLIP])(image=IMAGE, mask=2, strength=3), IMAGE[:, ::-1] * 6)
