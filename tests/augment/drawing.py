"""Running transforms with known draws, and comparing pictures."""

import numpy as np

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
