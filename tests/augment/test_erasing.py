import random

import numpy as np
import pytest
import torch

import batchwell
from batchwell import augment as A
from testdata.images import MEAN, STD, photo
from tests.augment.drawing import assert_same_distribution, run, seeded

GREY = np.full((30, 44, 3), 200, np.uint8)
NORMALIZE = A.Normalize(0, 1 / 255)  # which leaves 200, far from all that is written


def summary(result):
    """Where the first channel was erased, and what was written there."""
    rows, columns = np.nonzero(result[0].numpy() < 100)
    if not len(rows):
        return [0] * 9
    written = result.numpy()[:, rows, columns]
    place = rows.min(), rows.max(), columns.min(), columns.max(), len(rows)
    return *place, written[0, 0], written[2, -1], written[0].std(), written[1].mean()


def assert_erases_like(ours, theirs):
    torch.manual_seed(0)
    random.seed(0)
    steps = A.Compose([NORMALIZE, ours])
    with seeded(0):
        found = [summary(steps(GREY)) for _ in range(700)]
    assert_same_distribution(found, [summary(theirs(NORMALIZE(GREY))) for _ in found])


@pytest.mark.parametrize(
    "options",
    [{}, {"p": 1, "value": "random", "scale": (0.4, 1)}, {"p": 0.8, "value": (1, 2, -3), "ratio": (2, 4)}],
)
def test_erasing_is_distributed_as_torchvisions(options):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    assert_erases_like(A.RandomErasing(**options), v2.RandomErasing(**options))


@pytest.mark.parametrize(("mode", "count"), [("const", (1, 1)), ("rand", (1, 3)), ("pixel", (2, 2))])
def test_erasing_is_distributed_as_timms(mode, count):
    timm = pytest.importorskip("timm.data.random_erasing")
    theirs = timm.RandomErasing(0.9, mode=mode, min_count=count[0], max_count=count[1], device="cpu")
    assert_erases_like(A.RandomErasing(0.9, (0.02, 1 / 3), (0.3, 1 / 0.3), mode=mode, count=count), theirs)


def test_noise_is_normal_and_unrelated_between_neighbours_channels_and_samples():
    steps = A.Compose([NORMALIZE, A.RandomErasing(1, (0.81, 0.81), (1, 1), "random")])
    results = [run(steps, np.full((200, 200, 3), 200, np.uint8), seed) for seed in range(2)]
    one, other = (result[result < 100].view(3, 180, 180).numpy() for result in results)
    assert_same_distribution(one.ravel(), np.random.default_rng(0).standard_normal(100_000))
    for first, second in (one, other), (one[0], one[1]), (one[:, 1:], one[:, :-1]), (one.T[1:], one.T[:-1]):
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16, "channels_last": True}])
def test_erasing_with_normalize_equals_erasing_its_tensor_and_leaves_that_alone(options):
    normalize, erasing = A.Normalize(MEAN, STD, **options), A.RandomErasing(1, mode="pixel", count=3)
    tensor = normalize(photo())
    fused = run(A.Compose([normalize, erasing]), photo())
    assert torch.equal(fused, run(erasing, tensor)) and not torch.equal(fused, tensor)
    assert torch.equal(tensor, normalize(photo()))


def test_pixels_are_erased_with_a_colour_and_never_with_noise():
    result = run(A.RandomErasing(1, value=(1, 2, 3)), GREY)
    assert {tuple(pixel) for pixel in result.reshape(-1, 3)} == {(1, 2, 3), (200, 200, 200)}
    assert (GREY == 200).all()
    for step in A.RandomErasing(0, value="random"), A.RandomErasing(0, value=0.5):
        with pytest.raises(ValueError, match="put it after Normalize"):
            step(GREY)


def test_inplace_does_not_swallow_the_next_option():
    with pytest.raises(TypeError, match="by name"):
        A.Normalize(0.5, 0.5, torch.float16)
    with pytest.raises(TypeError, match="by name"):
        A.RandomErasing(1, (0.1, 0.2), (1, 2), 0, "pixel")


def test_a_source_fills_its_batches_with_erased_pictures(tmp_path):
    from PIL import Image

    (tmp_path / "class").mkdir()
    for number in range(4):
        Image.fromarray(GREY).save(tmp_path / "class" / f"{number}.png")
    steps = A.Compose([NORMALIZE, A.RandomApply([A.RandomErasing(1, mode="pixel")], 1)])
    dataset = batchwell.images.Folder(tmp_path, transform=steps)
    [(filled, _)] = batchwell.DataLoader(dataset, 4, seed=0)
    [samples] = batchwell.DataLoader(dataset, 4, seed=0, collate_fn=list)
    assert torch.equal(filled, torch.stack([image for image, _ in samples]))
    assert (filled.flatten(1).min(1).values < 100).all()


@pytest.mark.parametrize(
    "options",
    [
        {"value": "noise"},
        {"mode": "random"},
        {"mode": "rand", "value": 1},
        {"scale": (0, 2)},
        {"count": (3, 1)},
    ],
)
def test_wrong_arguments_are_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        A.RandomErasing(**options)
