import numpy as np
import pytest
import torch

from batchwell import augment as A
from tests.augment.targets.scene import BOXES, LABELS, SIZE, as_image, call, random_pipeline, scene_mask

v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")

MASK = scene_mask()
IMAGE = as_image(MASK)
POINTS = np.array([[3, 4], [30.25, 20.5], [55, 39]], np.float32)


@pytest.mark.parametrize(
    "steps",
    [
        lambda T: [T.RandomHorizontalFlip(1)],
        lambda T: [T.RandomVerticalFlip(1), T.Resize((33, 90))],
        lambda T: [T.CenterCrop((21, 31))],
        lambda T: [T.CenterCrop((20, 20)), T.RandomAffine((45, 45))],
        lambda T: [T.CenterCrop((30, 70)), T.Resize(20)],
        lambda T: [T.RandomCrop((46, 60), padding=(1, 2, 3, 4))],
        lambda T: [T.RandomAffine((25, 25), scale=(1.5, 1.5), shear=(8, 8, -5, -5))],
        lambda T: [T.RandomAffine((-70, -70), center=(10, 10)), T.RandomAffine((70, 70), center=(10, 10))],
    ],
)
def test_boxes_and_keypoints_are_torchvisions(steps):
    sample = {
        "image": tv_tensors.Image(IMAGE.transpose(2, 0, 1)),
        "boxes": tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=SIZE),
        "labels": torch.from_numpy(LABELS),
        "keypoints": tv_tensors.KeyPoints(POINTS, canvas_size=SIZE),
    }
    sanitized = [each for step in steps(v2) for each in (step, v2.SanitizeBoundingBoxes())]
    expected = v2.Compose(sanitized)(sample)
    result = A.Compose(steps(A))(**{**sample, "image": IMAGE})
    for key in ("boxes", "labels", "keypoints"):
        torch.testing.assert_close(result[key], expected[key], atol=1e-4, rtol=0)
        assert type(result[key]) is type(expected[key])
    assert result["boxes"].canvas_size == result["keypoints"].canvas_size == expected["boxes"].canvas_size


def test_every_object_that_shows_lies_in_its_box():
    centres = np.c_[(BOXES[:, :2] + BOXES[:, 2:]) / 2, LABELS][:, None]
    instances = LABELS[:, None, None] == MASK
    seen = []
    for seed in range(150):
        keywords = {"boxes": BOXES, "labels": LABELS, "keypoints": centres, "masks": instances}
        result = call(random_pipeline(seed), seed, image=IMAGE, **keywords)
        picture = result["image"][..., 0]
        objects = zip(*(result[key] for key in keywords), strict=True)
        for (x0, y0, x1, y1), label, ((x, y, visibility),), instance in objects:
            assert np.array_equal(instance, picture == label)
            rows, columns = np.nonzero(instance)
            assert ((x0 - 2 <= columns) & (columns < x1 + 2) & (y0 - 2 <= rows) & (rows < y1 + 2)).all()
            assert 0 <= x0 < x1 <= picture.shape[1] and 0 <= y0 < y1 <= picture.shape[0]
            if visibility:
                assert visibility == label and x0 - 3 <= x <= x1 + 3 and y0 - 3 <= y <= y1 + 3
        for label in set(LABELS) - set(result["labels"]):  # at most a sliver of it is left
            assert (picture == label).sum() <= max(picture.shape)
        seen.append(len(result["boxes"]))
    assert set(seen) >= {1, 2, 3}


def test_rand_augment_moves_a_box_to_the_extent_of_its_pixels():
    for name in ("shear_x", "shear_y", "translate_x", "translate_y", "rotate"):
        step = A.RandAugment(1, 9, excluded=set(A.RandAugment()._names) - {name})
        for seed in range(4):
            result = call(step, seed, image=IMAGE, boxes=BOXES[1:2])
            rows, columns = np.nonzero(result["image"][..., 0] == 2)
            extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            assert np.abs(result["boxes"] - extent).max() < 1


def test_a_box_that_vanishes_takes_all_that_belongs_to_it():
    labels = {"name": ["a", "b", "c"], "class": torch.tensor([7, 8, 9]), "crowd": (True, False, True)}
    result = A.CenterCrop((16, 20))(
        image=IMAGE,
        boxes=BOXES,
        labels=labels,
        keypoints=POINTS[:, None],
        masks=LABELS[:, None, None] == MASK,
    )
    assert result["boxes"].tolist() == [[2, 0, 20, 16]] and result["keypoints"].tolist() == [[[12.25, 8.5]]]
    assert result["labels"] == {"name": ["b"], "class": torch.tensor([8]), "crowd": (False,)}
    assert result["masks"].shape == (1, 16, 20) and result["masks"].sum() == 18 * 16


def test_a_mask_keeps_its_planes_however_many_boxes_there_are():
    for ending in ([], [v2.SanitizeBoundingBoxes(min_size=19)]):
        steps = A.Compose([A.CenterCrop((30, 40)), *ending])
        assert steps(image=IMAGE, mask=MASK[None], boxes=BOXES[:1])["mask"].shape == (1, 30, 40)
        assert steps(image=IMAGE, mask=np.stack([MASK] * 3), boxes=BOXES)["mask"].shape == (3, 30, 40)


def test_a_keypoint_at_the_edge_stays_visible_through_flips():
    points = [[55.5, 39.9, 2], [0, 0, 2]]
    ours = [A.RandomHorizontalFlip(1), A.RandomVerticalFlip(1), A.Resize(90)]
    for steps in (ours, ours[1:], [v2.RandomHorizontalFlip(1)]):
        assert A.Compose(steps)(image=IMAGE, keypoints=points)["keypoints"][:, 2].tolist() == [2, 2]


def test_results_have_the_types_of_what_was_given():
    flip = A.RandomHorizontalFlip(1)
    for boxes, dtype in (
        (BOXES.astype(int), "float32"),
        (BOXES.tolist(), "float32"),
        (BOXES.astype(float), "float64"),
    ):
        assert flip(image=IMAGE, boxes=boxes)["boxes"].dtype == dtype
    assert flip(image=IMAGE, boxes=torch.tensor(BOXES).long())["boxes"].dtype == torch.float32
    nothing = flip(image=IMAGE, boxes=[], labels=[], keypoints=[], masks=[])
    assert [np.shape(nothing[key]) for key in nothing] == [(*SIZE, 3), (0, 4), (0,), (0, 2), (0, *SIZE)]
    assert flip(image=IMAGE, labels=5)["labels"] == 5


def test_a_keypoint_that_has_left_the_picture_stays_hidden():
    steps = A.Compose([A.CenterCrop(20), A.CenterCrop(SIZE)])
    result = steps(image=IMAGE, keypoints=np.c_[POINTS, [2, 2, 1]])
    assert result["keypoints"].tolist() == [[3, 4, 0], [30.25, 20.5, 2], [55, 39, 0]]


def test_left_and_right_keypoints_change_places_in_each_flip():
    def moved(*steps):
        return A.Compose(steps, keypoint_pairs=[(0, 2)])(image=IMAGE, keypoints=POINTS)["keypoints"].tolist()

    assert moved(A.RandomHorizontalFlip(1)) == [[0, 39], [24.75, 20.5], [52, 4]]
    assert moved(A.RandomHorizontalFlip(1), A.RandomVerticalFlip(1)) == [[52, 35], [24.75, 18.5], [0, 0]]
    with pytest.raises(ValueError, match="names keypoint 3"):
        A.Compose([], keypoint_pairs=[(0, 3)])(image=IMAGE, keypoints=POINTS)
    with pytest.raises(ValueError, match="each named once"):
        A.Compose([], keypoint_pairs=[(0, 1), (1, 0)])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"boxes": [[30, 30, 5, 5]]}, "box 0 is .* COCO"),
        ({"boxes": [[0, 0, np.nan, 5]]}, "box 0 is"),
        ({"boxes": [[0.1, 0.2, 0.5, 0.6]]}, "must be in pixels"),
        ({"boxes": [0, 0, 5, 5]}, "a row of"),
        ({"boxes": tv_tensors.BoundingBoxes(BOXES, format="XYWH", canvas_size=SIZE)}, "not XYWH"),
        ({"boxes": tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(99, 99))}, "canvas_size"),
        ({"boxes": BOXES, "labels": [1, 2]}, "3 boxes, but 2 labels"),
        ({"boxes": BOXES, "labels": 4}, "one entry for each"),
        ({"boxes": BOXES, "keypoints": POINTS[None]}, "3 boxes, but 1 keypoints"),
        ({"keypoints": [1, 2, 3, 4]}, "points x 2"),
        ({"boxes": BOXES}, "padding that mirrors"),
    ],
)
def test_what_cannot_be_moved_is_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        A.RandomCrop(30, padding=2, padding_mode="reflect")(image=IMAGE, **keywords)
