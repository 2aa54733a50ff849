"""Trains a ResNet on two augmented views of each picture, from a list file and then from an LMDB.

    python examples/resnet_training.py
    torchrun --nproc-per-node 2 examples/resnet_training.py

Pictures are decoded and augmented on the GPU if there is one, and on the CPU otherwise. It makes its own
data, and needs torchvision and batchwell's `gpu` and `lmdb` extras.
"""

import argparse
import io
import os
import tempfile
from pathlib import Path

import lmdb
import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torchvision.models import resnet18

import batchwell
from batchwell import augment as A

COLOURS = {0: (200, 60, 40), 1: (40, 160, 60), 2: (50, 70, 210)}  # a picture's class is its main colour


def two_views(size):
    normalize = A.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), channels_last=True)
    steps = [A.RandomResizedCrop(size), A.RandomHorizontalFlip(), A.RandAugment(2, 9), normalize]
    return A.Views(A.Compose(steps), 2)


def train(name, dataset, device, epochs):
    loader = batchwell.DataLoader(
        dataset, 16, shuffle=True, seed=0, shard=True, num_workers=2, device=device, transform_on="auto"
    )
    model = resnet18(num_classes=len(COLOURS)).to(device, memory_format=torch.channels_last)
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)
    for epoch in range(epochs):
        losses = []
        for (first, second), labels in loader:
            loss = torch.nn.functional.cross_entropy(model(torch.cat([first, second])), labels.repeat(2))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        say(f"{name}, epoch {epoch}: loss {torch.stack(losses).mean():.3f}")
    say(loader.stats())


class LabelledRecords(torch.utils.data.Dataset):
    """Your own `__getitem__` may call the pipeline. Here a record is a byte for the class, then a JPEG."""

    def __init__(self, path, transform):
        self.records = batchwell.lmdb.Records(path)
        self.transform = transform

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        return self.transform(record[1:]), record[0]


def write_data(folder, count):
    generator = np.random.default_rng(0)  # so every rank makes the same
    lines = []
    with lmdb.open(str(folder / "train.lmdb"), map_size=1 << 30) as database:
        for number in range(count):
            label = number % len(COLOURS)
            patches = (generator.normal(COLOURS[label], 40, (6, 8, 3))).clip(0, 255).astype(np.uint8)
            file = io.BytesIO()
            Image.fromarray(patches).resize((320, 240)).save(file, "JPEG")
            (folder / f"{number}.jpg").write_bytes(file.getvalue())
            lines.append(f"{number}.jpg {label}\n")
            with database.begin(write=True) as transaction:
                transaction.put(b"%08d" % number, bytes([label]) + file.getvalue())
    (folder / "train.txt").write_text("".join(lines))


def join_other_ranks():
    """Returns this rank's device."""
    gpus = torch.cuda.device_count()
    device = torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        has_gpu_each = gpus >= int(os.environ["LOCAL_WORLD_SIZE"])
        dist.init_process_group("nccl" if has_gpu_each else "gloo")
    return device


def say(text):
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=64, help="of a view, in pixels")
    parser.add_argument("--pictures", type=int, default=192)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    device, views = join_other_ranks(), two_views(arguments.size)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data(folder, arguments.pictures)
        train("list", batchwell.images.List(folder / "train.txt", transform=views), device, arguments.epochs)
        train("LMDB", LabelledRecords(folder / "train.lmdb", views), device, arguments.epochs)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
