"""Rows whose batches are delivered to a CUDA device. `make gpu-check` runs them."""

import dataclasses
import functools
import itertools
import os
from functools import partial

import torch

from batchwell.memory.limits import usable_cores
from benchmarks.peers import batchwell_loader, torch_loader
from benchmarks.workload import Workload, weighted_sums
from benchmarks.workloads import images

BATCH = 256
REHEARSAL = "BATCHWELL_REHEARSE_GPU"
"""With this variable set, the rows run on the tests' stand-in for a GPU. Their figures then mean nothing."""
ENGINE_SHARES = (0.65, 0.85, 1.0)  # DALI's hw_decoder_load; the first is its default


def is_rehearsal():
    return REHEARSAL in os.environ


def missing_gpu():
    # Counting devices does not start CUDA, which the forked contenders must each do for themselves.
    return None if torch.cuda.device_count() or is_rehearsal() else "there is no CUDA device"


def missing_gpu_or_photos():
    return missing_gpu() or images.missing_photos()


@functools.cache
def stand_in():
    import pytest

    from tests.stand_in_gpu import StandInGpu

    os.environ["TRITON_INTERPRET"] = "0"
    return StandInGpu(pytest.MonkeyPatch())


def device():
    return stand_in().device if is_rehearsal() else "cuda"


class Delivered:
    """Yields each batch once it has arrived, so that work still queued on the GPU is not counted as done."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        for batch in self.batches:
            batch = [part.to(device(), non_blocking=True) for part in batch]
            if not is_rehearsal():
                torch.cuda.current_stream().synchronize()
            yield batch


class Training:
    """Yields each batch after a training step of ResNet-50 on it, in bfloat16."""

    def __init__(self, batches):
        from torchvision.models import resnet50

        torch.backends.cudnn.benchmark = True
        self.batches = batches
        self.model = resnet50().to(device(), memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)

    def __iter__(self):
        rows = slice(2 if is_rehearsal() else None)
        for step, (pictures, labels) in enumerate(self.batches):
            with torch.autocast(pictures.device.type, torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(self.model(pictures[rows]), labels[rows])
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            if step % 4 == 3:
                loss.item()  # as a loop does that logs, so the host cannot run far ahead
            yield pictures, labels


def our_loader(dataset, shuffle, workers, **options):
    return batchwell_loader(dataset, BATCH, shuffle, workers, seed=0, device=device(), **options)


def our_pictures(rand_augment, transform_on, workers, folder, shuffle):
    dataset = images.later_epochs(images.our_steps(rand_augment), folder, passes=1024)
    return Delivered(our_loader(dataset, shuffle, workers, transform_on=transform_on))


def torch_pinned(make_dataset, workers, folder, shuffle):
    return Delivered(torch_loader(make_dataset(folder), BATCH, shuffle, workers, pin_memory=True))


def dali_pictures(rand_augment, threads, engine_share, folder, shuffle):
    return Delivered(images.dali_batches(rand_augment, threads, folder, shuffle, BATCH, engine_share))


def picture_row(name, rand_augment, cores):
    workers = max(min(cores, usable_cores()) - 1, 1)  # one core is the trainer's
    contenders = {
        f"batchwell/{workers} workers": partial(our_pictures, rand_augment, "gpu", workers),
        f"batchwell-cpu/{workers} workers": partial(our_pictures, rand_augment, "cpu", workers),
        f"torch/{workers} workers": partial(
            torch_pinned, partial(images.TorchvisionPhotos, rand_augment), workers
        ),
    }
    if images.has_dali() and torch.cuda.device_count():  # DALI has no stand-in
        for share in ENGINE_SHARES:
            contenders[f"dali/{share} on the engines"] = partial(
                dali_pictures, rand_augment, workers + 1, share
            )
    return _on_gpu(images.row(name, 1.0, rand_augment), contenders=contenders, cores=cores)


def training_loader(folder, shuffle):
    steps = images.our_steps(True, dtype=torch.bfloat16, channels_last=True)
    return our_loader(images.later_epochs(steps, folder, passes=1024), shuffle, 3, transform_on="gpu")


def training_with_loading(folder, shuffle):
    return Training(training_loader(folder, shuffle))


def training_without_loading(folder, shuffle):
    with training_loader(folder, shuffle) as loader:
        return Training(itertools.cycle(list(itertools.islice(loader, 3))))


def training_row():
    contenders = {
        "batchwell/3 workers": training_with_loading,
        "resident/no loading": training_without_loading,
    }
    return _on_gpu(images.row("resnet-gpu", 0.97, True), contenders=contenders, cores=4, seconds=4.0)


def large_tensors(folder):
    pool = torch.rand(BATCH, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    dataset = torch.utils.data.TensorDataset(pool, torch.arange(len(pool)))
    return torch.utils.data.Subset(dataset, list(range(len(pool))) * 200)


def our_large_tensors(workers, folder, shuffle):
    return Delivered(our_loader(large_tensors(folder), shuffle, workers))


def tensor_row():
    workers = min(usable_cores(), 4)
    contenders = {
        f"batchwell/{workers} workers": partial(our_large_tensors, workers),
        f"torch/{workers} workers": partial(torch_pinned, large_tensors, workers),
    }
    row = Workload(
        "big-gpu",
        BATCH,
        1.0,
        contenders,
        fingerprint=lambda batches: weighted_sums([[part.cpu() for part in batch] for batch in batches]),
    )
    return _on_gpu(row, missing=missing_gpu, checked_batches=1)


def _on_gpu(row, **changes):
    usual = {"floor": None, "missing": missing_gpu_or_photos, "checked_batches": 3, "seconds": 2.0}
    warm_batches = 1 if is_rehearsal() else 34  # more than 15 workers and the stage can have made ahead
    return dataclasses.replace(row, batch_size=BATCH, warm_batches=warm_batches, **{**usual, **changes})


WORKLOADS = [
    picture_row("images-gpu", False, cores=4),
    picture_row("images-ra-gpu", True, cores=4),
    training_row(),
    picture_row("images-gpu-16", False, cores=16),
    picture_row("images-ra-gpu-16", True, cores=16),
    tensor_row(),
]
