import collections

import numpy as np
import pytest
import torch

from batchwell import BatchwellWarning
from batchwell import augment as A
from tests.augment.drawing import run, seeded
from tests.augment.targets.scene import BOXES, LABELS, as_image, moving_steps, noise, random_pipeline

MASKS = torch.from_numpy(np.stack([noise(seed=seed) for seed in range(6)]))
IMAGES = torch.from_numpy(as_image(MASKS.numpy()))
FLIP = A.RandomHorizontalFlip(1)
CROP = A.CenterCrop((16, 20))  # which leaves the second box


def test_masks_go_where_they_go_one_by_one():
    for seed in range(10):
        padding = A.RandomCrop(40, 9, pad_if_needed=True, mask_fill=251)
        steps = A.Compose([A.RandomChoice(moving_steps()), random_pipeline(seed), padding], mask_fill=255)
        images, masks = run(A.Batched(steps), (IMAGES, MASKS), seed)
        with seeded(seed):
            expected = [
                steps(image=image.numpy(), mask=mask) for image, mask in zip(IMAGES, MASKS, strict=True)
            ]
        assert torch.equal(masks, torch.stack([each["mask"] for each in expected]))
        assert torch.equal(masks.where(masks < 250, 0), images[..., 0])


@pytest.mark.parametrize(
    "masks",
    [
        MASKS.long(),
        MASKS > 99,
        MASKS.bfloat16(),
        MASKS[:, None].long(),
        MASKS[:, None].expand(-1, 5, -1, -1).float(),
    ],
)
def test_a_mask_is_known_by_its_shape_and_keeps_its_type(masks):
    for batch in (run(A.Batched(FLIP), [IMAGES, masks]), A.Batched(FLIP, 0)([IMAGES, {"y": masks}])):
        moved = batch[1]["y"] if isinstance(batch[1], dict) else batch[1]
        assert moved.dtype == masks.dtype and torch.equal(moved, masks.flip(-1))


def test_a_mask_that_looks_like_images_is_known_by_its_name():
    for masks in (MASKS[..., None], IMAGES):
        assert torch.equal(A.Batched(FLIP)({"image": IMAGES, "mask": masks})["mask"], masks.flip(2))
        images, moved = run(A.Batched(A.RandomAffine(30), mask=-1), (IMAGES, masks))
        assert torch.equal(moved[..., 0], images[..., 0])
    images, moved = run(A.Batched(A.RandomAffine(30), field=0), (IMAGES, MASKS[..., None]))
    assert torch.equal(moved[..., 0], images[..., 0])


def test_targets_are_found_in_each_usual_kind_of_batch():
    flipped = MASKS.flip(2)
    assert torch.equal(A.Batched(FLIP)({"pixel_values": IMAGES, "labels": MASKS})["labels"], flipped)
    assert torch.equal(torch.stack(A.Batched(FLIP)((IMAGES, list(MASKS)))[1]), flipped)
    assert np.array_equal(A.Batched(FLIP)((IMAGES, MASKS.numpy()))[1], flipped)
    batch = collections.namedtuple("Batch", "images boxes")(IMAGES, torch.tensor([[[1, 2, 5, 6]]] * 6))
    assert A.Batched(FLIP)(batch).boxes.tolist() == [[[51, 2, 55, 6]]] * 6


def test_only_the_masks_of_objects_are_filled_with_0():
    pad = A.Batched(A.Compose([A.CenterCrop(60)], mask_fill=255))
    objects = MASKS[:, None].expand(-1, 2, -1, -1)
    for masks, fill in ((MASKS, 255), (list(MASKS), 255), (objects, 0), (list(objects), 0)):
        assert pad({"images": IMAGES, "masks": masks})["masks"][0].flatten()[0] == fill


def test_each_view_takes_its_own_masks_along():
    view = {"image": IMAGES, "mask": MASKS}
    for each in run(A.Batched(A.RandomAffine(30)), [view, view]):
        assert torch.equal(each["mask"], each["image"][..., 0])
    with pytest.warns(BatchwellWarning, match=r"leaves batch\[1\]\['image'\]"):
        assert A.Batched(FLIP, field=0)([view, view])[1] is view
    with pytest.raises(ValueError, match=r"batch\[2\] cannot move with both batch\[0\] and batch\[1\]"):
        A.Batched(FLIP)([IMAGES, IMAGES, MASKS])


def test_what_is_no_mask_stays_and_what_may_be_one_is_named():
    attention = torch.ones(6, 77)
    assert A.Batched(FLIP)({"image": IMAGES, "mask": attention})["mask"] is attention
    assert A.Batched(FLIP, mask=[])((IMAGES, MASKS))[1] is MASKS
    doubts = [
        ({"image": IMAGES, "mask": MASKS[:, ::2]}, r"batch\['mask'\] has the shape"),
        ((IMAGES, MASKS[:, ::2, ::2]), r"batch\[1\] has the shape"),
        ((IMAGES, torch.ones(6, 17, 10, 14)), r"batch\[1\] has the shape"),
        ((IMAGES, torch.ones(6, 17, 2)), "If it holds keypoints"),
        ((IMAGES, torch.ones(6, 2, 4)), "If it holds boxes"),
        ((IMAGES, [torch.ones(2, 4)] * 6), "If it holds boxes"),
        ({"image": IMAGES, "bbox": torch.ones(6, 4)}, "If it holds boxes"),
        ((IMAGES, IMAGES.float()), r"leaves batch\[1\] as it is"),
        ((MASKS[..., None], MASKS[..., None]), "moves each in its own way"),
    ]
    for batch, message in doubts:
        with pytest.warns(BatchwellWarning, match=message):
            A.Batched(FLIP)(batch)
    with pytest.raises(ValueError, match="cannot be moved"):
        A.Batched(FLIP, mask=1)((IMAGES, attention))


def test_masks_are_not_read_back_from_the_device():
    images, masks = run(A.Batched(random_pipeline(0)), (IMAGES.to("meta"), MASKS.to("meta")))
    assert masks.is_meta and masks.shape == images.shape[:3]


def test_lists_of_boxes_lose_those_that_vanish():
    boxes, labels = torch.from_numpy(BOXES), torch.from_numpy(LABELS)
    result = A.Batched(CROP)({"image": IMAGES, "boxes": [boxes] * 6, "labels": [labels] * 6})
    assert [each.tolist() for each in result["boxes"]] == [[[2, 0, 20, 16]]] * 6
    assert [each.tolist() for each in result["labels"]] == [[2]] * 6
    target = {"boxes": boxes, "labels": labels, "masks": MASKS[:3], "image_id": 5}
    _, (first, *_) = A.Batched(CROP)((IMAGES, [target] * 6))
    assert (
        first["boxes"].tolist() == [[2, 0, 20, 16]]
        and first["labels"].tolist() == [2]
        and first["image_id"] == 5
    )
    assert torch.equal(first["masks"], MASKS[1:2, 12:28, 18:38])


def test_tensors_of_boxes_keep_their_shape():
    boxes, labels = torch.from_numpy(BOXES).expand(6, -1, -1), torch.from_numpy(LABELS).expand(6, -1)
    steps = A.Batched(CROP, boxes=1, labels=2, keypoints=3)
    _, moved, kept, points = steps((IMAGES, boxes, labels, boxes[..., :2]))
    assert moved.tolist() == [[[0, 0, 0, 0], [2, 0, 20, 16], [0, 0, 0, 0]]] * 6
    assert kept.tolist() == [[-1, 2, -1]] * 6 and points.tolist() == [[[-16, -9], [2, -2], [26, 16]]] * 6
    single = A.Batched(CROP)({"image": IMAGES[:3], "boxes": boxes[0], "labels": labels[0]})
    assert torch.equal(single["boxes"], moved[0]) and torch.equal(single["labels"], kept[0])
