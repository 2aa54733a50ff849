"""Photographs and their masks decoded, cropped to 384, flipped, jittered and normalized."""

import importlib.util
import os
from functools import partial

import numpy as np
import torch
from PIL import Image, ImageFilter

from benchmarks import floors
from benchmarks.peers import ours, peers
from benchmarks.workload import Workload
from benchmarks.workloads.images import MEAN, PASSES, STD, missing_photos, photo_paths, picture_statistics

BATCH, SIDE = 16, 384
AREA = (0.25, 1.0)
JITTER = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1}
CLASSES = 8


def missing():
    if importlib.util.find_spec("albumentations") is None:
        return "it needs Albumentations"
    return missing_photos()


def pair_paths(folder):
    root = folder / "segmentation"
    names = [f"{number:04}" for number in range(len(photo_paths()))]
    return [(root / f"images/{name}.jpg", root / f"masks/{name}.png") for name in names]


def write_pairs(folder):
    """A mask is its photograph blurred and cut into bands of brightness, saved as a grey PNG."""
    for photo, (image, mask) in zip(photo_paths(), pair_paths(folder), strict=True):
        image.parent.mkdir(parents=True, exist_ok=True)
        mask.parent.mkdir(exist_ok=True)
        image.unlink(missing_ok=True)
        image.symlink_to(photo)
        blurred = Image.open(photo).convert("L").filter(ImageFilter.GaussianBlur(12))
        Image.fromarray(np.asarray(blurred) // (256 // CLASSES)).save(
            mask
        )  # without the photograph's metadata


def our_pairs(folder, passes=1):
    from batchwell import augment as A
    from batchwell.images import Pairs

    moving = [A.RandomResizedCrop(SIDE, AREA), A.RandomHorizontalFlip()]
    steps = A.Compose([*moving, A.ColorJitter(**JITTER), A.Normalize(MEAN, STD)])
    names = [image.stem for image, _ in pair_paths(folder)] * passes
    root = folder / "segmentation"
    return Pairs(root / "images", root / "masks", steps, names=names, exif_orientation=False)


def later_epochs(folder):
    """Each file is read many times, so nearly always it is known to be sound."""
    dataset = our_pairs(folder)
    return torch.utils.data.Subset(dataset, list(range(len(dataset))) * PASSES)


class AlbumentationsPairs(torch.utils.data.Dataset):
    """As its documentation advises: OpenCV's decoder on one thread, and the crop first."""

    def __init__(self, folder):
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or its import asks the network for a newer release
        import albumentations
        from albumentations.pytorch import ToTensorV2

        self.paths = pair_paths(folder)
        self.transform = albumentations.Compose(
            [
                albumentations.RandomResizedCrop((SIDE, SIDE), AREA),
                albumentations.HorizontalFlip(),
                albumentations.ColorJitter(**JITTER, p=1),
                albumentations.Normalize(MEAN, STD),
                ToTensorV2(),
            ]
        )

    def __len__(self):
        return len(self.paths) * PASSES

    def __getitem__(self, index):
        import cv2

        cv2.setNumThreads(0)
        image, mask = map(str, self.paths[index % len(self.paths)])
        result = self.transform(
            image=cv2.imread(image, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION),
            mask=cv2.imread(mask, cv2.IMREAD_UNCHANGED),
        )
        return result["image"], result["mask"]


def pair_statistics(batches):
    """Those of the pictures, the masks' shape and type, and the share of each class."""
    masks = np.concatenate([np.asarray(masks) for _, masks in batches])
    exact, close = picture_statistics([(images, np.zeros(len(images))) for images, _ in batches])
    shares = np.bincount(masks.ravel(), minlength=CLASSES) / masks.size
    return (exact, masks.shape, str(masks.dtype)), [*close, *shares.tolist()]


def _beside_albumentations():
    """Its transforms under each of the other loaders, as one family."""
    return {
        f"albumentations/{name.replace('/', ', ')}": make
        for name, make in peers(AlbumentationsPairs, BATCH).items()
    }


WORKLOADS = [
    Workload(
        "segmentation",
        BATCH,
        2.0,
        {
            **ours(later_epochs, BATCH),
            "batchwell-first-epoch/2 workers": ours(lambda folder: our_pairs(folder, 200), BATCH)[
                "batchwell/2 workers"
            ],
            **_beside_albumentations(),
        },
        floor=partial(floors.entropy_decoding, photo_paths),
        prepare=write_pairs,
        missing=missing,
        fingerprint=pair_statistics,
        checked_batches=24,
        tolerance=0.1,
        seconds=3.0,
    )
]
