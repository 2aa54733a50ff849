"""Windows of half a million events to voxel grids, against h5py and whole-array torch operations."""

import os
from functools import partial

import numpy as np

from benchmarks import floors
from benchmarks.peers import ours, peers
from benchmarks.workload import Workload, leaves

WINDOWS, EVENTS, DURATION_US = 40, 500_000, 50_000
GRID = (15, 480, 640)


class H5pyWindows:
    def __init__(self, folder):
        self.folder, self.pid = folder, None

    def __len__(self):
        return WINDOWS

    def __getitem__(self, index):
        import h5py

        from testdata.events import torch_voxel_grid  # also loads hdf5plugin

        if self.pid != os.getpid():
            file = h5py.File(self.folder / "events.h5")
            self.columns = {name: file["events"][name] for name in "xypt"}
            self.firsts = [*file["ms_to_idx"][:: DURATION_US // 1000].tolist(), None]
            self.table, self.pid = h5py.File(self.folder / "map.h5")["rectify_map"][...], os.getpid()
        window = slice(*self.firsts[index : index + 2])
        events = {name: column[window] for name, column in self.columns.items()}
        events["x"], events["y"] = np.ascontiguousarray(self.table[events["y"], events["x"]].T)
        return torch_voxel_grid(events, *GRID)


def windows(folder):
    from batchwell import events

    grid = events.VoxelGrid(*GRID)
    return events.Windows(folder / "events.h5", DURATION_US, None, folder / "map.h5", grid, clip=True)


def write(folder):
    from testdata import events

    columns = events.random_events(WINDOWS * EVENTS, WINDOWS * DURATION_US, *GRID[1:])
    events.write_recording(folder / "events.h5", columns, 10**10, chunks=(40_000,), **events.BLOSC_ZSTD)
    events.write_rectify_map(folder / "map.h5", events.lens_map(*GRID[1:]))


def some_cells(batches):
    grids = leaves(batches)
    return [(grid.shape, str(grid.dtype)) for grid in grids], np.stack(grids).ravel()[::997].tolist()


WORKLOADS = [
    Workload(
        "events",
        batch_size=2,
        target=10,
        contenders={**ours(windows, 2), **peers(H5pyWindows, 2)},
        floor=partial(floors.decompressing_events, WINDOWS),
        prepare=write,
        fingerprint=some_cells,
        checked_batches=1,
        tolerance=1e-3,
    )
]
