"""The photographs through the pipelines that DeiT and DINO train with."""

import importlib.util
from functools import partial

import numpy as np
import torch
from PIL import Image

from benchmarks import floors
from benchmarks.peers import ours, peers
from benchmarks.workload import Workload
from benchmarks.workloads import images
from benchmarks.workloads.images import MEAN, STD

POLICY = "rand-m9-mstd0.5-inc1"


def our_deit():
    from batchwell import augment as A

    fill = [round(255 * mean) for mean in MEAN]
    return [
        A.RandomResizedCrop(224, interpolation="bicubic"),
        A.RandomHorizontalFlip(),
        A.RandAugment.from_timm(POLICY, fill=fill, interpolation="bicubic"),
        A.Normalize(MEAN, STD),
        A.RandomErasing(0.25, (0.02, 1 / 3), (0.3, 1 / 0.3), mode="pixel"),
    ]


def timms_deit():
    from timm.data import create_transform

    return create_transform(
        224, is_training=True, interpolation="bicubic", auto_augment=POLICY, re_prob=0.25, re_mode="pixel"
    )


def dino_views(library, bicubic, ending):
    """Two large views and eight small ones. `library` is torchvision's v2 or ours, which have these names."""

    def view(size, scale, blur, *extra):
        steps = [
            library.RandomResizedCrop(size, scale, interpolation=bicubic, antialias=True),
            library.RandomHorizontalFlip(),
            library.RandomApply([library.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            library.RandomGrayscale(0.2),
            library.RandomApply([library.GaussianBlur(9, (0.1, 2.0))], blur),
        ]
        return library.Compose([*steps, *extra, *ending])

    large = [view(224, (0.4, 1.0), 1.0), view(224, (0.4, 1.0), 0.1, library.RandomSolarize(128, 0.2))]
    return large + [view(96, (0.05, 0.4), 0.5)] * 8


def our_dino():
    from batchwell import augment as A

    return [A.Views(dino_views(A, "bicubic", [A.Normalize(MEAN, STD)]))]


def torchvisions_dino():
    from torchvision.transforms import v2

    ending = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    return partial(each_view, dino_views(v2, v2.InterpolationMode.BICUBIC, [*ending, v2.ToPureTensor()]))


def each_view(views, image):
    return [view(image) for view in views]


def as_pil_image(path):
    return Image.open(path).convert("RGB")


def as_tensor(path):
    from torchvision.io import decode_jpeg, read_file

    return decode_jpeg(read_file(path), "RGB")


class PeerPhotos(torch.utils.data.Dataset):
    def __init__(self, read, make_transform, folder):
        self.paths, self.read, self.transform = images.photo_paths(), read, make_transform()

    def __setstate__(self, state):
        torch.set_num_threads(1)  # in Grain's spawned workers, which would otherwise fight over the cores
        vars(self).update(state)

    def __len__(self):
        return len(self.paths) * images.PASSES

    def __getitem__(self, index):
        label = index % len(self.paths)
        return self.transform(self.read(self.paths[label])), label


def view_statistics(batches):
    """`picture_statistics` of the large views together, and of the small ones."""
    parts = [
        images.picture_statistics([(view, labels) for views, labels in batches for view in views[which]])
        for which in (slice(2), slice(2, None))
    ]
    return [exact for exact, _ in parts], np.concatenate([close for _, close in parts]).tolist()


def missing(library):
    if not importlib.util.find_spec(library):
        return f"it needs {library}"
    return images.missing_photos()


def row(name, batch_size, target, our_steps, library, their_transform, readers, **checks):
    contenders = ours(lambda folder: images.later_epochs(our_steps(), folder), batch_size)
    for reader_name, read in readers.items():
        for setting, make in peers(partial(PeerPhotos, read, their_transform), batch_size).items():
            contenders[f"{setting}, {reader_name}"] = make
    return Workload(
        name,
        batch_size,
        target,
        contenders,
        floor=partial(floors.entropy_decoding, images.photo_paths),
        missing=partial(missing, library),
        tolerance=0.1,
        seconds=3.0,
        **checks,
    )


WORKLOADS = [
    row(
        "deit",
        64,
        2.5,
        our_deit,
        "timm",
        timms_deit,
        {"PIL": as_pil_image},
        fingerprint=images.picture_statistics,
        checked_batches=9,
    ),
    row(
        "dino",
        16,
        4,
        our_dino,
        "torchvision",
        torchvisions_dino,
        {"PIL": as_pil_image, "tensors": as_tensor},
        fingerprint=view_statistics,
        checked_batches=9,
    ),
]
