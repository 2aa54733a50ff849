"""Running transforms with known draws, and comparing pictures."""

import numpy as np
import torch

from batchwell import augment as A
from batchwell.augment.plan import Plan
from batchwell.base.scope import WHOLE_BATCH, BatchScope


def seeded(seed):
    """Within it, `rng()` is one generator that depends on `seed` alone."""
    return BatchScope((seed,), [0], [WHOLE_BATCH])


def run(transform, image, seed=0):
    with seeded(seed):
        return transform(image)


def difference(ours, theirs):
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    assert ours.shape == theirs.shape
    return np.abs(ours - theirs)


def planned(steps, image, seed=0):
    """The plan that the steps make, not yet carried out."""
    with seeded(seed):
        return A.Compose(steps)._extend(Plan.of(image))


def draws(step, shape, count=1500):
    """The operations of `count` calls, with no crop folded into the source."""
    start = Plan.of(np.zeros(shape, np.uint8)).shared()
    with seeded(0):
        return [step._extend(start).operations for _ in range(count)]


def as_tensor(pixels):
    return torch.from_numpy(np.atleast_3d(pixels).copy()).permute(2, 0, 1)


def as_pixels(tensor):
    return tensor.permute(1, 2, 0).numpy()


def assert_same_distribution(ours, theirs):
    """Kolmogorov and Smirnov's test on each column, at a level of one in 100,000."""
    ours, theirs = (np.asarray(rows, float).reshape(len(rows), -1).round(4) for rows in (ours, theirs))
    limit = 2.47 * np.sqrt(1 / len(ours) + 1 / len(theirs))
    for column, (our, their) in enumerate(zip(np.sort(ours.T), np.sort(theirs.T), strict=True)):
        values = np.concatenate([our, their])
        gaps = our.searchsorted(values, "right") / len(our) - their.searchsorted(values, "right") / len(their)
        assert np.abs(gaps).max() < limit, f"column {column}"
