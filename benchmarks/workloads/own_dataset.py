"""The user's own Dataset, with only the import changed."""

from functools import partial

import torch

from benchmarks import floors
from benchmarks.peers import batchwell_loader, contender, peers, torch_loader
from benchmarks.workload import Workload


class InMemory(torch.utils.data.Dataset):
    """`length` samples over `distinct` tensors, far more than the processor's caches hold."""

    def __init__(self, shape, distinct, length):
        self.values = torch.rand(distinct, *shape, generator=torch.Generator().manual_seed(0))
        self.distinct, self.length = distinct, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.values[index % self.distinct], index % 10


class ManyTensors(torch.utils.data.Dataset):
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        return {f"field{n}": torch.arange(index, index + 20 + (index + 37 * n) % 201) for n in range(50)}


def big(folder):
    return InMemory((3, 224, 224), 256, 50_000)


def tiny(folder):
    return InMemory((128,), 200_000, 200_000)


def tiny_arrays(folder):
    dataset = tiny(folder)
    dataset.values = dataset.values.numpy()
    return dataset


def many(folder):
    return ManyTensors()


def as_list(samples):
    return samples


def rows(name, make_dataset, batch_size, target, collate=None):
    def using(loader, workers, **options):
        return contender(make_dataset, batch_size, loader, workers, collate=collate, **options)

    others = peers(make_dataset, batch_size, collate, prefetch_factor=2)  # the default, as ours has
    del others["torch/0 workers"]
    ours = {
        "batchwell/2 workers": using(batchwell_loader, 2),
        "batchwell+seed/2 workers": using(batchwell_loader, 2, seed=0),
    }
    alone = {"batchwell/0 workers": using(batchwell_loader, 0), "torch/0 workers": using(torch_loader, 0)}
    floor = partial(floors.indexing, make_dataset, batch_size)
    return [
        Workload(name, batch_size, target, {**ours, **others}, against="torch", floor=floor),
        Workload(f"{name}-0", batch_size, 0.9, alone, against="torch", seconds=1.0),
    ]


WORKLOADS = [
    *rows("big", big, 64, 7),
    *rows("many", many, 4, 85, as_list),
    *rows("tiny-numpy", tiny_arrays, 256, 8),
    *rows("tiny-tensors", tiny, 256, 6),
]
