"""Image transforms that decode, crop, resize and normalize in one pass. They draw only from `rng()`."""

from batchwell.augment.affine import RandomAffine
from batchwell.augment.batched import Batched
from batchwell.augment.branches import RandomApply, RandomChoice
from batchwell.augment.colour import ColorJitter, GaussianBlur, RandomGrayscale, RandomSolarize
from batchwell.augment.compose import Compose, Views
from batchwell.augment.conversion.converted import convert
from batchwell.augment.erasing import RandomErasing
from batchwell.augment.foreign import ImageOnly, OnPIL
from batchwell.augment.geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from batchwell.augment.mixing import MixUpCutMix
from batchwell.augment.normalize import Normalize
from batchwell.augment.rand_augment import RandAugment, TrivialAugmentWide

__all__ = [
    "Batched",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "GaussianBlur",
    "ImageOnly",
    "MixUpCutMix",
    "Normalize",
    "OnPIL",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "TrivialAugmentWide",
    "Views",
    "convert",
]
