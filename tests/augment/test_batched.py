import collections

import numpy as np
import pytest
import torch

from batchwell import augment as A
from batchwell.augment.policies import POLICIES
from testdata.images import MEAN, STD, photo
from tests.augment.drawing import difference, run, seeded
from tests.stand_in_gpu import needs_cuda

NAMES = list(POLICIES["torchvision"].operations)
IMAGES = torch.from_numpy(
    np.stack([photo(30, 41, seed) for seed in range(11)] + [np.full((30, 41, 3), 9, np.uint8)])
)
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def one_by_one(steps, images, seed=0):
    with seeded(seed):
        return np.stack([A.Compose(steps)(image) for image in images.numpy()])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", POLICIES)
@pytest.mark.parametrize("name", NAMES)
def test_each_operation_matches_its_per_sample_form(name, variant, device):
    for magnitude in (0, 9, 20, 30):
        steps = [A.RandAugment(1, magnitude, variant=variant, excluded=set(NAMES) - {name})]
        for images in (IMAGES, IMAGES[..., :1], IMAGES[:, :1, :1], IMAGES[:, :2]):
            batched = run(A.Batched(steps), images.to(device))
            assert batched.dtype == torch.uint8 and batched.device.type == device
            assert difference(batched.cpu(), one_by_one(steps, images)).max() <= 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_pipeline_draws_for_each_image_as_the_per_sample_forms_do(device):
    steps = [A.RandomHorizontalFlip(), A.RandAugment(3, fill=(9, 8, 7)), A.Normalize(MEAN, STD)]
    before = IMAGES.clone()
    for seed in range(5):
        batched = run(A.Batched(A.Compose(steps)), IMAGES.to(device), seed)
        assert batched.dtype == torch.float32 and batched.is_contiguous()
        assert (difference(batched.cpu(), one_by_one(steps, IMAGES, seed)) > 1e-5).mean() < 1e-3
    assert torch.equal(IMAGES, before)


def test_steps_may_change_the_size():
    steps = [A.RandomCrop(24), A.RandomResizedCrop((9, 12)), A.Normalize(0, 1), A.RandomErasing()]
    assert difference(run(A.Batched(steps), IMAGES), one_by_one(steps, IMAGES)).max() < 1.01 / 255
    assert A.Batched(steps)(IMAGES[:0]).shape == (0, 3, 9, 12)
    assert A.Batched(steps[:2], channels_first=True)(IMAGES.permute(0, 3, 1, 2)).shape == (12, 3, 9, 12)


def test_it_runs_the_kernels_of_transform_on(gpu):
    steps, images = [A.RandomHorizontalFlip(), A.RandAugment(3), A.Normalize(MEAN, STD)], IMAGES[:4]
    batched = run(A.Batched(steps), images.to(gpu.device))
    assert (difference(batched.cpu(), one_by_one(steps, images)) > 1e-5).mean() < 1e-3


def test_nothing_is_read_back_from_the_device():
    images = torch.empty(200, 8, 8, 3, dtype=torch.uint8, device="meta")  # has no values to read
    for variant in POLICIES:
        steps = [A.RandomHorizontalFlip(), A.RandAugment(variant=variant), A.Normalize(MEAN, STD)]
        result = run(A.Batched(steps), images)
        assert result.shape == (200, 3, 8, 8) and result.is_meta


def test_images_are_found_within_a_batch_and_the_rest_is_kept():
    flip, labels = A.Batched(A.RandomHorizontalFlip(1)), torch.arange(12)
    pair = collections.namedtuple("Pair", "views label")
    result = flip(pair([IMAGES, IMAGES], {"label": labels, "name": ("a", "b")}))
    assert all(torch.equal(view, IMAGES.flip(2)) for view in result.views)
    assert result.label == {"label": labels, "name": ("a", "b")}


def test_masks_are_not_taken_for_images():
    batch = {"image": IMAGES, "mask": IMAGES[..., :1]}
    with pytest.raises(ValueError, match="field="):
        A.Batched(A.Normalize(0.5, 0.5))(list(batch.values()))
    assert A.Batched(A.Normalize(0.5, 0.5))(batch)["mask"] is batch["mask"]
    result = A.Batched(A.Normalize(0.5, 0.5), field="image")(batch)
    assert (
        result["image"].shape == (12, 3, 30, 41)
        and result["mask"] is batch["mask"]
        and batch["image"] is IMAGES
    )


def test_channels_may_come_first():
    steps, planes = [A.RandomHorizontalFlip(), A.RandAugment()], IMAGES.permute(0, 3, 1, 2)
    expected = run(A.Batched(steps), IMAGES).permute(0, 3, 1, 2)
    assert torch.equal(run(A.Batched(steps, channels_first=True), planes), expected)
    with pytest.raises(ValueError, match="channels_first=True"):
        A.Batched(steps)(planes)


def test_what_cannot_be_batched_is_refused():
    for step in (torch.neg, A.RandomApply([torch.neg]), A.Views([A.Resize(8)])):
        with pytest.raises(TypeError, match="no batched form"):
            A.Batched([step])
    with pytest.raises(RuntimeError, match="cannot share a batch"):
        run(A.Batched(A.RandomApply([A.Resize(8)])), IMAGES)
    with pytest.raises(ValueError, match="last step"):
        A.Batched([A.Normalize(0, 1), A.RandAugment()])
    for batch in (IMAGES, (IMAGES, IMAGES[..., 0])):
        with pytest.raises(TypeError, match="the step after it takes uint8"):
            A.Batched([A.RandomApply([A.Normalize(0, 1)], 1), A.RandomHorizontalFlip(1)])(batch)
        with pytest.raises(ValueError, match="all or none"):
            run(A.Batched(A.RandomApply([A.Normalize(0, 1)])), batch)
    with pytest.raises(TypeError, match="no uint8"):
        A.Batched([A.Normalize(0, 1)])([IMAGES.float()])
