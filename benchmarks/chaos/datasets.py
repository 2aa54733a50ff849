"""Every kind of dataset, small enough that an epoch passes between two faults."""

import itertools
import os
import random
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

import batchwell
from batchwell import augment
from testdata import events, hdf5, lmdb, shards

VALUES = np.random.default_rng(0).integers(0, 40, (200, 3, 48, 48), np.uint8)


class Drawn(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.rand(20_000), np.random.rand(3), random.random(), batchwell.rng().random()


class Replayed(torch.utils.data.IterableDataset):
    """It has no state, so a new worker reads its way back."""

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return ((number, random.random()) for number in range(worker.id, 300, worker.num_workers))


class Stateful(torch.utils.data.IterableDataset):
    given = 0

    def __iter__(self):
        while self.given < 150:
            self.given += 1
            yield self.given, torch.utils.data.get_worker_info().id
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class Kind(NamedTuple):
    name: str
    make: Callable
    """Is given the folder, or its URL."""
    is_source: bool = True
    """One of batchwell's, which takes threads and blocks."""
    is_served: bool = True


def write_all(folder):
    """Gives the kinds of dataset that read these files."""
    pictures = _write_pictures(folder)
    hdf5.write(folder / "rows.h5", {"x": VALUES}, chunks=(50, 1, 16, 16), compression="gzip", shuffle=True)
    hdf5.write(folder / "keyed.h5", {f"{n:03}": row for n, row in enumerate(VALUES)}, compression="gzip")
    events.write_recording(
        folder / "events.h5", events.random_events(50_000, 100_000, 24, 32), chunks=(4000,)
    )
    lmdb.write_lmdb(folder / "db", {b"%08d" % n: data for n, data in enumerate(pictures)}, subdir=False)
    members = {
        f"{n}.{end}": data for n, jpg in enumerate(pictures) for end, data in [("jpg", jpg), ("cls", b"1")]
    }
    shards.write_tar(folder / "a.tar", members)
    shards.write_parquet(folder / "a.parquet", {"jpg": pictures, "label": list(range(200))}, 20)
    np.save(folder / "a.npy", VALUES)
    VALUES.tofile(folder / "tokens.bin")
    for path in folder.rglob("*"):
        os.utime(path, (0, 0))  # or files this new are waited for
    return _kinds(folder)


def _write_pictures(folder):
    names = [f"images/{number % 3}/{number}.jpg" for number in range(len(VALUES))]
    for name, row in zip(names, VALUES, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(row.transpose(1, 2, 0) * 6).save(folder / name)
        mask = folder / name.replace("images", "masks").replace("jpg", "png")
        mask.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(row[0]).save(mask)
    (folder / "list.txt").write_text("".join(f"{name} 1\n" for name in names))
    return [(folder / name).read_bytes() for name in names]


def _kinds(folder):
    crop, normalize = augment.RandomResizedCrop(32), augment.Normalize([0.5] * 3, [0.2] * 3)
    steps = augment.Compose([crop, augment.RandAugment(), augment.ColorJitter(0.4, 0.4), normalize])
    paired_steps = augment.Compose([crop, augment.RandomHorizontalFlip(), normalize])
    grid, copies = batchwell.events.VoxelGrid(3, 24, 32), itertools.count()

    def uncached_rows(root):
        """Its chunks span many rows, so the workers fill the shared cache."""
        name = f"rows{next(copies)}.h5"
        shutil.copy2(folder / "rows.h5", folder / name)
        return batchwell.hdf5.Rows(f"{root}/{name}", "x")

    return [
        Kind("own dataset", lambda root: Drawn(), is_source=False, is_served=False),
        Kind("hdf5.Rows", uncached_rows),
        Kind("stream", lambda root: Replayed(), is_source=False, is_served=False),
        Kind("tar", lambda root: batchwell.tar.Samples(f"{root}/a.tar", ["jpg", "cls"], {"jpg": steps})),
        Kind("images.List", lambda root: batchwell.images.List(f"{root}/list.txt", transform=steps)),
        Kind("stream with state", lambda root: Stateful(), is_source=False, is_served=False),
        Kind("parquet", lambda root: batchwell.parquet.Rows(f"{root}/a.parquet", ["jpg"], {"jpg": steps})),
        Kind("hdf5.Keyed", lambda root: batchwell.hdf5.Keyed(f"{root}/keyed.h5")),
        Kind(
            "images.Folder",
            lambda root: batchwell.images.Folder(f"{root}/images", transform=steps),
            is_served=False,
        ),
        Kind("lmdb", lambda root: batchwell.lmdb.Records(f"{root}/db", transform=steps)),
        Kind("events", lambda root: batchwell.events.Windows(f"{root}/events.h5", 1000, transform=grid)),
        Kind("arrays.Rows", lambda root: batchwell.arrays.Rows(f"{root}/a.npy")),
        Kind("arrays.Tokens", lambda root: batchwell.arrays.Tokens(f"{root}/tokens.bin", 3000, "uint16")),
        Kind(
            "images.Pairs",
            lambda root: batchwell.images.Pairs(f"{root}/images", f"{root}/masks", transform=paired_steps),
            is_served=False,
        ),
        Kind("time windows", lambda root: batchwell.hdf5.Rows(f"{root}/rows.h5", "x", window=3)),
    ]
