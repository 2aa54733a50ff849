"""Image transforms that decode, crop, resize and normalize in one pass. They draw only from `rng()`."""

from batchwell.augment.batched import Batched
from batchwell.augment.compose import Compose, Views
from batchwell.augment.geometry import CenterCrop, RandomHorizontalFlip, RandomResizedCrop, Resize
from batchwell.augment.normalize import Normalize
from batchwell.augment.rand_augment import RandAugment

__all__ = [
    "Batched",
    "CenterCrop",
    "Compose",
    "Normalize",
    "RandAugment",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
    "Views",
]
