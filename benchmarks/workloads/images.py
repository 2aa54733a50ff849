"""Photographs decoded, cropped to 224, flipped and normalized, without and with RandAugment."""

import importlib.util
import os
import warnings
from functools import partial

import numpy as np
import torch
from PIL import Image

from benchmarks import floors
from benchmarks.peers import ours, peers
from benchmarks.workload import Workload
from testdata import third_party

BATCH = 64
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PASSES = 16  # over the photographs in one epoch, so that an epoch is many batches long


def missing_photos():
    return None if third_party("photos") else "it needs a folder of JPEGs at $BATCHWELL_TEST_DATA/photos"


def has_dali():
    return importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")


def photo_paths():
    return sorted(map(str, third_party("photos").iterdir()))


def our_steps(rand_augment, **output):
    from batchwell import augment as A

    extra = [A.RandAugment(2, 9)] if rand_augment else []
    return [A.RandomResizedCrop(224), A.RandomHorizontalFlip(), *extra, A.Normalize(MEAN, STD, **output)]


def our_photos(folder, steps, passes=1):
    from batchwell import augment, images

    lines = [f"{path}\t{label}\n" for label, path in enumerate(photo_paths())]
    listing = folder / f"{os.getpid()}.txt"
    listing.write_text("".join(lines) * passes)
    dataset = images.List(listing, transform=augment.Compose(steps))
    listing.unlink()
    return dataset


def later_epochs(steps, folder, passes=PASSES):
    """Each file is read many times, so nearly always it is known to be sound."""
    dataset = our_photos(folder, steps)
    return torch.utils.data.Subset(dataset, list(range(len(dataset))) * passes)


def first_epoch(rand_augment, folder):
    """So long that no entry comes twice: every file is decoded to its end."""
    return our_photos(folder, our_steps(rand_augment), passes=500)


class TorchvisionPhotos(torch.utils.data.Dataset):
    """What a careful user writes: torchvision's decoder, and its v2 transforms on uint8 tensors."""

    def __init__(self, rand_augment, folder):
        from torchvision.transforms import v2

        self.paths = photo_paths()
        self.transform = v2.Compose(
            [
                v2.RandomResizedCrop(224, antialias=True),
                v2.RandomHorizontalFlip(),
                *([v2.RandAugment(2, 9)] if rand_augment else []),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize(MEAN, STD, inplace=True),
            ]
        )

    def __setstate__(self, state):
        torch.set_num_threads(1)  # in Grain's spawned workers, which would otherwise fight over the cores
        vars(self).update(state)

    def __len__(self):
        return len(self.paths) * PASSES

    def __getitem__(self, index):
        from torchvision.io import decode_jpeg, read_file

        label = index % len(self.paths)
        return self.transform(decode_jpeg(read_file(self.paths[label]), "RGB")), label


def dali_batches(rand_augment, threads, folder, shuffle, batch_size=BATCH, engine_share=None):
    """DALI's fused decoder. Its RandAugment gets torchvision's fill and interpolation, as the others have.

    With `engine_share` it runs on the GPU, whose JPEG engines get that share of the pictures.
    """
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.auto_aug.rand_augment import rand_augment as dali_rand_augment

    paths = photo_paths()
    on_gpu = engine_share is not None
    decoder = {"device": "cpu"}
    if on_gpu:
        sizes = [Image.open(path).size for path in paths]  # told beforehand, it allocates only once
        width, height = np.max(sizes, axis=0).tolist()
        hints = {"preallocate_width_hint": width, "preallocate_height_hint": height}
        decoder = {"device": "mixed", "hw_decoder_load": engine_share, **hints}

    @pipeline_def(
        batch_size=batch_size,
        num_threads=threads,
        device_id=0 if on_gpu else None,
        enable_conditionals=rand_augment,
    )
    def photos():
        data, labels = fn.readers.file(
            files=paths, labels=list(range(len(paths))), random_shuffle=shuffle, initial_fill=len(paths)
        )
        images = fn.decoders.image_random_crop(data, random_area=[0.08, 1.0], num_attempts=10, **decoder)
        images = fn.resize(images, size=[224, 224], antialias=True)
        if rand_augment:
            images = dali_rand_augment(
                images, 2, 9, shape=[224, 224], fill_value=0, interp_type=types.INTERP_NN
            )
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), mean=mean, std=std), labels

    with warnings.catch_warnings(record=True):  # DALI's RandAugment calls operators that it has deprecated
        pipeline = photos()
        pipeline.build()
    while True:
        images, labels = pipeline.run()
        if on_gpu:
            yield torch.from_dlpack(images.as_tensor()), torch.tensor(labels.as_array()[:, 0]).long().cuda()
        else:
            # Left in DALI's buffers, sample by sample: making one tensor of them would cost it a copy.
            yield _DaliImages(images), labels.as_array()[:, 0].astype(np.int64)


class _DaliImages:
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __array__(self, dtype=None, copy=None):
        return np.stack([np.array(image) for image in self.images])


def picture_statistics(batches):
    """Shapes, types and labels must be equal. Brightness, spread and fine detail must be close."""
    images, labels = (
        np.concatenate([_as_array(part) for part in parts]) for parts in zip(*batches, strict=True)
    )
    # Detail is what a resize without antialiasing, or from too small a decoding, would change.
    detail = np.abs(np.diff(images, axis=3)).mean()
    exact = images.shape, str(images.dtype), str(labels.dtype), labels.tolist()
    return exact, [*images.mean((0, 2, 3)).tolist(), float(images.std()), 10 * float(detail)]


def _as_array(part):
    if not torch.is_tensor(part):
        return np.asarray(part)
    return (part.float() if part.dtype is torch.bfloat16 else part).cpu().numpy()


def row(name, target, rand_augment):
    contenders = {
        **ours(lambda folder: later_epochs(our_steps(rand_augment), folder), BATCH),
        "batchwell-first-epoch/2 workers": ours(partial(first_epoch, rand_augment), BATCH)[
            "batchwell/2 workers"
        ],
        **peers(partial(TorchvisionPhotos, rand_augment), BATCH),
    }
    if has_dali():
        contenders |= {
            f"dali/{count} threads": partial(dali_batches, rand_augment, count) for count in (2, 3)
        }
    return Workload(
        name,
        BATCH,
        target,
        contenders,
        floor=partial(floors.entropy_decoding, photo_paths),
        missing=missing_photos,
        fingerprint=picture_statistics,
        checked_batches=9,
        tolerance=0.08,
        seconds=3.0,
    )


WORKLOADS = [row("images", 1.9, rand_augment=False), row("images-ra", 3, rand_augment=True)]
