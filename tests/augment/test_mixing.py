from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from batchwell import BatchwellWarning, DataLoader
from batchwell import augment as A
from tests.augment.drawing import run
from tests.support import assert_same


def flat_pictures(count, height=13, width=18):
    """Picture n is 1 in channel n and 0 elsewhere, so a channel's mean is that picture's share."""
    return torch.eye(count)[:, :, None, None].repeat(1, 1, height, width), torch.arange(count)


@pytest.mark.parametrize("count", [1, 2, 5, 8])
@pytest.mark.parametrize("alphas", [(0.8, 0), (0, 1.0), (0.8, 1.0)])
def test_a_label_weighs_as_much_as_its_share_of_the_pixels(count, alphas):
    batch = flat_pictures(count)
    for seed in range(20):
        images, labels = run(A.MixUpCutMix(count, *alphas), batch, seed)
        torch.testing.assert_close(labels, images.mean((2, 3)))
    assert_same(batch, flat_pictures(count))


def test_every_picture_gets_another_one_and_not_a_repeat_of_itself():
    repeats = torch.arange(5).repeat_interleave(3)
    _, labels = run(A.MixUpCutMix(5, 100, 0), (torch.zeros(15, 1, 8, 8), repeats))
    assert (labels > 0).sum(1).tolist() == [2] * 15


@pytest.mark.parametrize("p", [1, 0.6])
def test_the_draws_are_distributed_as_timms(p):
    timm = pytest.importorskip("timm.data")
    stats = pytest.importorskip("scipy.stats")
    theirs = timm.Mixup(0.8, 1.0, prob=p, switch_prob=0.3, label_smoothing=0.1, num_classes=2)
    ours = A.MixUpCutMix(2, label_smoothing=0.1, p=p, cutmix_p=0.3)
    np.random.seed(0)
    torch.manual_seed(0)

    def weights_and_corners(mix):
        results = [mix(*flat_pictures(2)) for _ in range(1500)]
        return np.array([(labels[0, 0], images[0, 0, 0, 0]) for images, labels in results]).round(4)

    assert stats.ks_2samp(weights_and_corners(ours), weights_and_corners(theirs)).pvalue.min() > 0.01


def test_labels_are_smoothed_as_torchs_loss_smooths_them():
    (images, labels), scores = flat_pictures(4), torch.randn(4, 6)
    same_images, targets = A.MixUpCutMix(6, 0, 0, label_smoothing=0.2)(images, labels)
    loss = torch.nn.functional.cross_entropy
    torch.testing.assert_close(loss(scores, targets), loss(scores, labels, label_smoothing=0.2))
    assert same_images is images


def test_it_repeats_with_any_workers_and_after_a_resume_and_differs_between_ranks():
    def loader(**options):
        data = TensorDataset(*flat_pictures(24))
        return DataLoader(data, 4, shuffle=True, seed=3, batch_transform=A.MixUpCutMix(24), **options)

    whole, interrupted, resumed = list(loader()), loader(), loader(num_workers=2)
    next(iter(interrupted))
    resumed.load_state_dict(interrupted.state_dict())
    assert_same(list(resumed), whole[1:])
    weights = [labels.max().item() for rank in (0, 1) for _, labels in loader(shard=(rank, 2))]
    assert len(set(weights)) == 6


def test_on_a_device_it_gives_what_it_gives_on_the_cpu(gpu):
    options = {"batch_size": 2, "seed": 0, "batch_transform": A.MixUpCutMix(8)}
    data = TensorDataset(*flat_pictures(8))
    on_device = [[part.cpu() for part in batch] for batch in DataLoader(data, device=gpu.device, **options)]
    torch.testing.assert_close(on_device, list(DataLoader(data, **options)))


@pytest.mark.parametrize("alphas", [(1, 0), (0, 1)])
def test_it_keeps_device_type_and_layout_and_reads_no_value_back(alphas):
    images, labels = (part.to("meta") for part in flat_pictures(4))  # which has no values
    images = images.to(torch.bfloat16, memory_format=torch.channels_last)
    mixed, targets = A.MixUpCutMix(4, *alphas)(images, labels)
    assert (mixed.device, mixed.dtype, mixed.stride()) == (images.device, images.dtype, images.stride())
    assert (targets.device, targets.dtype) == (images.device, torch.float32)


def test_the_rest_of_a_batch_stays_as_it_is():
    images, labels = flat_pictures(4)
    expected = run(A.MixUpCutMix(4), (images, labels))
    Batch = namedtuple("Batch", "images labels names")
    assert_same(run(A.MixUpCutMix(4), Batch(images, labels, "abcd")), Batch(*expected, "abcd"))
    by_name = run(A.MixUpCutMix(4, fields=("x", "y")), {"y": torch.eye(4), "x": images, "n": 1})
    assert_same(by_name, {"y": expected[1], "x": expected[0], "n": 1})


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((torch.zeros(2, 3, 8, 8), torch.tensor([0, 4])), "label 4, but classes is 4"),
        ((torch.zeros(2, 3, 8, 8), torch.tensor([-1, 0])), "label -1"),
        ((torch.zeros(2, 3, 8, 8), torch.tensor([0.5, 1])), "2 integer labels, or 2 x 4"),
        ((torch.zeros(2, 3, 8, 8, dtype=torch.uint8), torch.arange(2)), "after Normalize"),
        ((torch.zeros(2, 8, 8, 3), torch.arange(2)), "channels x height x width"),
        (([torch.zeros(2, 3, 8, 8)] * 2, torch.arange(2)), "as one tensor"),
        ({"image": 0, "label": 1}, r"\['image', 'label'\]. Name the two with fields="),
        (torch.zeros(2, 3, 8, 8), "pictures and labels"),
    ],
)
def test_a_batch_that_cannot_be_mixed_is_refused(batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        A.MixUpCutMix(4)(batch)


@pytest.mark.parametrize(
    "wrong", [{"classes": ["cat"]}, {"classes": 0}, {"mixup_alpha": -1}, {"p": 2}, {"fields": "xy"}]
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} must"):
        A.MixUpCutMix(**{"classes": 3, **wrong})


def test_masks_that_would_no_longer_match_give_a_warning():
    images, labels = flat_pictures(4)
    with pytest.warns(BatchwellWarning, match=r"does not mix batch\[2\]"):
        A.MixUpCutMix(4)([images, labels, images[:, 0].long()])
