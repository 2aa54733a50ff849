"""The image rows and the large-batch row again, with each batch delivered to a CUDA device."""

import dataclasses
from functools import partial

import torch

from batchwell.base.limits import usable_cores
from benchmarks.peers import batchwell_loader
from benchmarks.workload import Workload, weighted_sums
from benchmarks.workloads import images


def missing_gpu():
    # Counting devices does not start CUDA, which the forked contenders must each do for themselves.
    return None if torch.cuda.device_count() else "there is no CUDA device"


class Delivered:
    """Yields each batch once it has arrived, so that work still queued on the GPU is not counted as done."""

    def __init__(self, batches, device):
        self.batches = batches
        self.device = device

    def __iter__(self):
        for batch in self.batches:
            batch = [part.to(self.device, non_blocking=True) for part in batch]
            if self.device == "cuda":
                torch.cuda.current_stream().synchronize()
            yield batch


def torch_pinned(make_dataset, device, folder, shuffle):
    loader = torch.utils.data.DataLoader(
        make_dataset(folder),
        images.BATCH,
        shuffle,
        num_workers=_workers(),
        persistent_workers=True,
        pin_memory=True,
    )
    return Delivered(loader, device)


def our_loader(make_dataset, device, folder, shuffle, **options):
    loader = batchwell_loader(
        make_dataset(folder), images.BATCH, shuffle, _workers(), seed=0, device=device, **options
    )
    return Delivered(loader, device)


def our_batched_steps(rand_augment, device, folder, shuffle):
    """Workers only decode and crop. uint8 crosses the bus, and the rest runs on the device."""
    from batchwell.augment import Batched

    crop, *rest = images.our_steps(rand_augment)
    return our_loader(
        partial(images.later_epochs, [crop]), device, folder, shuffle, batch_transform=Batched(rest)
    )


def our_worker_steps(rand_augment, device, folder, shuffle):
    return our_loader(partial(images.later_epochs, images.our_steps(rand_augment)), device, folder, shuffle)


def dali_on_gpu(rand_augment, folder, shuffle):
    return Delivered(images.dali_batches(rand_augment, _workers(), folder, shuffle, on_gpu=True), "cuda")


def image_row(name, rand_augment, device="cuda"):
    contenders = {
        "batchwell/in workers": partial(our_worker_steps, rand_augment, device),
        "batchwell/batch_transform": partial(our_batched_steps, rand_augment, device),
        "torch/pin_memory": partial(torch_pinned, partial(images.TorchvisionPhotos, rand_augment), device),
    }
    if device == "cuda" and images.has_dali():
        contenders["dali/GPU decoding"] = partial(dali_on_gpu, rand_augment)
    return dataclasses.replace(
        images.row(name, 1.0, rand_augment),
        contenders=contenders,
        missing=lambda: missing_gpu() or images.missing_photos(),
        seconds=4.0,
    )


def large_tensors(folder):
    pool = torch.rand(images.BATCH, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    dataset = torch.utils.data.TensorDataset(pool, torch.arange(len(pool)))
    return torch.utils.data.Subset(dataset, list(range(len(pool))) * 200)


def tensor_row(device="cuda"):
    return Workload(
        "big-gpu",
        images.BATCH,
        1.0,
        {
            "batchwell/device": partial(our_loader, large_tensors, device),
            "torch/pin_memory": partial(torch_pinned, large_tensors, device),
        },
        missing=missing_gpu,
        fingerprint=lambda batches: weighted_sums([[part.cpu() for part in batch] for batch in batches]),
        seconds=4.0,
    )


def _workers():
    return min(usable_cores(), 8)


WORKLOADS = [tensor_row(), image_row("images-gpu", False), image_row("images-ra-gpu", True)]
