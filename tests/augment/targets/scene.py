"""A picture whose targets can be read off its pixels, and the pipelines that move it."""

import numpy as np

from batchwell import augment as A
from batchwell.augment.policies import MATRICES, POLICIES
from tests.augment.drawing import seeded

SIZE = 40, 56
BOXES = np.array([[2, 3, 12, 15], [20, 10, 38, 30], [44, 28, 56, 40]], np.float32)
LABELS = np.array([1, 2, 3])
COLOUR_OPERATIONS = set(POLICIES["torchvision"].operations) - set(MATRICES)


def scene_mask():
    """Each box filled with its label."""
    mask = np.zeros(SIZE, np.uint8)
    for (x0, y0, x1, y1), label in zip(BOXES.astype(int), LABELS, strict=True):
        mask[y0:y1, x0:x1] = label
    return mask


def noise(size=SIZE, seed=0):
    """As a mask, it shows an error of one pixel anywhere."""
    return np.random.default_rng(seed).integers(1, 250, size, np.uint8)


def as_image(mask):
    return np.repeat(mask[..., None], 3, axis=-1)


def call(steps, seed=0, **keywords):
    with seeded(seed):
        return steps(**keywords)


def moving_steps():
    """Every step that moves pixels, by nearest neighbour and with a black fill, as masks are by default."""
    return [
        A.RandomResizedCrop((30, 44), interpolation="nearest"),
        A.Resize((50, 33), "nearest"),
        A.CenterCrop((30, 70)),
        A.RandomCrop((32, 36), padding=(1, 2, 3, 4), pad_if_needed=True),
        A.RandomHorizontalFlip(),
        A.RandomVerticalFlip(),
        A.RandomAffine(40, (0.2, 0.2), (0.7, 1.3), 10),
        A.RandAugment(2, 15, excluded=COLOUR_OPERATIONS),
        A.RandomApply([A.RandomAffine(20), A.RandomHorizontalFlip()]),
        A.RandomChoice([A.RandomVerticalFlip(1), A.RandomAffine(0, (0.3, 0.3))]),
    ]


def random_pipeline(seed):
    steps = moving_steps()
    return A.Compose([steps[each] for each in np.random.default_rng(seed).integers(len(steps), size=4)])
