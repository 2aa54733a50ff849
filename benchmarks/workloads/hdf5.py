"""batchwell's HDF5 sources, against the h5py datasets that a careful user writes."""

import os
from functools import partial

import numpy as np

from benchmarks import floors
from benchmarks.peers import ours, peers
from benchmarks.workload import Workload
from testdata import third_party

PATCHES = 20_000


class H5pyRows:
    """Opens its file once in each process and keeps the `h5py.Dataset` objects."""

    def __init__(self, folder):
        import h5py

        self.path, self.pid = folder / "data.h5", None
        with h5py.File(self.path) as file:
            self.length = len(file["label"])

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.pid != os.getpid():
            import h5py

            file = h5py.File(self.path)
            self.data, self.label, self.pid = file["data"], file["label"], os.getpid()
        return self.data[index], self.label[index]


class H5pyKeyed:
    """Keeps its `h5py.Dataset` objects too, with their chunk caches off: the row allows no decoded cache."""

    def __init__(self, folder):
        import h5py

        self.path, self.pid = folder / "data.h5", None
        with h5py.File(self.path) as file:
            self.keys = list(file)

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        if self.pid != os.getpid():
            import h5py

            file = h5py.File(self.path, rdcc_nbytes=0)
            self.datasets, self.pid = [file[key] for key in self.keys], os.getpid()
        return self.datasets[index][...].astype(np.uint16)


def rows(folder):
    from batchwell import hdf5

    return hdf5.Rows(folder / "data.h5", ["data", "label"])


def keyed(folder):
    from batchwell import hdf5

    return hdf5.Keyed(folder / "data.h5", dtype=np.uint16)


def in_blocks(folder, shuffle, workers):
    """The cache and the window are each a quarter of the data."""
    import batchwell

    quarter = PATCHES * 3 * 64 * 64 // 4
    batchwell.hdf5.set_cache_size(quarter)
    options = {"shuffle": "blocks", "shuffle_window": quarter} if shuffle else {}
    if workers:
        options.update(num_workers=workers, persistent_workers=True, prefetch_factor=4)
    return batchwell.DataLoader(rows(folder), 16, **options)


class WholeArray:
    """h5py reads all of the file in one call, which is the least work that it can do for an epoch."""

    def __init__(self, folder, shuffle):
        self.path = folder / "data.h5"

    def __len__(self):
        return PATCHES // 16

    def __iter__(self):
        import h5py

        with h5py.File(self.path) as file:
            data, label = file["data"][...], file["label"][...]
        return ([data[start : start + 16], label[start : start + 16]] for start in range(0, len(data), 16))


def write_plain(folder):
    from testdata.hdf5 import write

    random = np.random.default_rng(0)
    data, label = random.random((200_000, 128), np.float32), random.integers(0, 1000, 200_000)
    write(folder / "data.h5", {"data": data, "label": label})


def write_patches(folder, chunks):
    import h5py

    from testdata.hdf5 import photo_patches

    with h5py.File(folder / "data.h5", "w") as file:
        file.create_dataset("data", data=photo_patches(PATCHES), chunks=chunks, compression="gzip")
        file["label"] = np.arange(PATCHES) % 200


def write_keyed(folder):
    """Twelve grey frames for each key: whole numbers kept as float64, as preprocessing scripts leave them."""
    from testdata.hdf5 import photo_patches, write

    frames = photo_patches(200 * 12, side=128)[:, 1].reshape(200, 12, 128, 128, 1)
    clips = {f"clip{number:03}": clip.astype(np.float64) for number, clip in enumerate(frames)}
    write(folder / "data.h5", clips, compression="gzip")


def without_photos():
    return None if third_party("photos") else "needs the photos in BATCHWELL_TEST_DATA"


def row(name, batch_size, target, our_dataset, their_dataset, prepare, **options):
    contenders = {**ours(our_dataset, batch_size), **peers(their_dataset, batch_size)}
    return Workload(name, batch_size, target, contenders, prepare=prepare, **options)


WORKLOADS = [
    row("rows-plain", 256, 40, rows, H5pyRows, write_plain, floor=partial(floors.copying_rows, 256)),
    row(
        "rows-gzip",
        64,
        3.5,
        rows,
        H5pyRows,
        partial(write_patches, chunks=(1, 3, 64, 64)),
        floor=floors.inflating_rows,
        missing=without_photos,
    ),
    row(
        "rows-auto",
        16,
        4000,
        rows,
        H5pyRows,
        partial(write_patches, chunks=True),
        floor=partial(floors.copying_rows, 16),
        missing=without_photos,
        checked_batches=1,
    ),
    Workload(
        "blocks",
        16,
        0.6,
        {
            **{f"batchwell/{workers} workers": partial(in_blocks, workers=workers) for workers in (0, 2)},
            "h5py/whole array": WholeArray,
        },
        prepare=partial(write_patches, chunks=True),
        missing=without_photos,
        checked_batches=1,
        warm_batches=0,
        whole_epochs=True,
    ),
    row("keyed", 4, 2.5, keyed, H5pyKeyed, write_keyed, floor=floors.inflating_keys, missing=without_photos),
]
