"""Two augmented views of each JPEG in an LMDB, with its index, sharded over ranks.

    torchrun --nproc-per-node 2 examples/images_torchrun.py

It needs batchwell's `images` and `lmdb` extras, and makes its own data.
"""

import io
import tempfile

import lmdb
import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

import batchwell
from batchwell import augment as A

SAMPLES = 96


def train(path, step):
    # The ten lines. For files on disk, use images.List("train.txt", ...) or images.Folder("train", ...).
    crop, flip = A.RandomResizedCrop(224), A.RandomHorizontalFlip()
    normalize = A.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    augment = A.Compose([crop, flip, A.RandAugment(2, 9), normalize])
    dataset = batchwell.Indexed(batchwell.lmdb.Records(path, transform=A.Views(augment, 2)))
    loader = batchwell.DataLoader(dataset, 16, shuffle=True, seed=0, shard=True, num_workers="auto")
    for epoch in range(2):
        for (first, second), indices in loader:
            step(epoch, first, second, indices)


def write_jpegs(path):
    generator = np.random.default_rng(0)  # so every rank makes the same database
    with lmdb.open(path, map_size=1 << 26) as database, database.begin(write=True) as transaction:
        for number in range(SAMPLES):
            file = io.BytesIO()
            Image.fromarray(generator.integers(0, 256, (6, 8, 3), np.uint8)).resize((320, 240)).save(
                file, "JPEG"
            )
            transaction.put(b"%08d" % number, file.getvalue())


def main():
    dist.init_process_group("gloo")
    seen = torch.zeros(2, SAMPLES, dtype=torch.int64)

    def step(epoch, first, second, indices):
        """Your model goes here. The views are float32, batch x 3 x 224 x 224."""
        assert first.shape == second.shape == (len(indices), 3, 224, 224) and not torch.equal(first, second)
        seen[epoch] += torch.bincount(indices, minlength=SAMPLES)

    with tempfile.TemporaryDirectory() as path:
        write_jpegs(path)
        train(path, step)
    dist.all_reduce(seen)
    if dist.get_rank() == 0:
        for epoch, counts in enumerate(seen):
            once = int((counts == 1).sum())
            print(f"epoch {epoch}: {dist.get_world_size()} ranks saw {once} of {SAMPLES} images exactly once")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
