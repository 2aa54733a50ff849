"""What a row of the benchmark consists of."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch


def leaves(batch):
    if isinstance(batch, dict):
        batch = [batch[key] for key in sorted(batch)]
    if isinstance(batch, list | tuple):
        return [leaf for part in batch for leaf in leaves(part)]
    return [batch.numpy() if isinstance(batch, torch.Tensor) else np.asarray(batch)]


def weighted_sums(batches):
    """Shapes, types and an order-sensitive sum of every array: equal only for equal values."""
    arrays = leaves(batches)
    sums = [float(np.dot(array.ravel(), np.arange(array.size) % 251 + 1.0)) for array in arrays]
    return [(array.shape, str(array.dtype)) for array in arrays], sums


@dataclass(frozen=True)
class Workload:
    name: str
    batch_size: int
    target: float
    contenders: dict[str, Callable[[Path, bool], Iterable]]
    """"family/setting" to `make(folder, shuffle)`, which gives batches each time it is iterated.

    A trial picks each family's best setting for the rounds. Our family is "batchwell".
    """
    against: str | None = None
    """The family that the target refers to; None for the fastest peer."""
    floor: Callable[[Path], Callable[[], int]] | None = None
    """One of `floors`. It is run on every core at once."""
    prepare: Callable[[Path], None] = lambda folder: None
    """Writes the row's files. Called once for a folder."""
    missing: Callable[[], str | None] = lambda: None
    """Why the row cannot run here, if so."""
    fingerprint: Callable[[list], tuple[object, list[float]]] = weighted_sums
    """From the first unshuffled batches: something that must be equal, and numbers that must be close."""
    checked_batches: int = 3
    tolerance: float = 1e-9
    seconds: float = 1.5
    warm_batches: int = 1
    """Taken before the clock starts."""
    whole_epochs: bool = False
    """Stop the clock only at the end of an epoch, for work that is spread unevenly over it."""
    cores: int | None = None
    """The most that a contender may use."""
