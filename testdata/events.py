"""Synthetic event-camera recordings in the DSEC layout, and the plain way to make a voxel grid of them."""

import h5py
import hdf5plugin
import numpy as np
import torch

BLOSC_ZSTD = dict(hdf5plugin.Blosc("zstd", 1, hdf5plugin.Blosc.BITSHUFFLE))


def random_events(count, duration_us, height, width, seed=0):
    random = np.random.default_rng(seed)
    return {
        "x": random.integers(0, width, count, np.uint16),
        "y": random.integers(0, height, count, np.uint16),
        "p": random.integers(0, 2, count, np.uint8),
        "t": np.sort(random.integers(0, duration_us, count, np.uint32)),
    }


def write_recording(path, events, t_offset=None, indexed=True, **options):
    with h5py.File(path, "w") as file:
        for name, column in events.items():
            file.create_dataset(f"events/{name}", data=column, **(options if len(column) else {}))
        if t_offset is not None:
            file["t_offset"] = np.int64(t_offset)
        if indexed:
            milliseconds = np.arange(int(events["t"].max(initial=0)) // 1000 + 1)
            file["ms_to_idx"] = np.searchsorted(events["t"], 1000 * milliseconds).astype(np.uint64)
    return path


def lens_map(height, width):
    """A barrel distortion that moves the corners out of the picture."""
    y, x = np.mgrid[:height, :width].astype(np.float32)
    across, down = x - width / 2, y - height / 2
    stretch = 0.98 + 0.05 * (across**2 + down**2) / (width / 2) ** 2
    return np.stack([width / 2 + across * stretch, height / 2 + down * stretch], axis=-1).astype(np.float32)


def write_rectify_map(path, table):
    with h5py.File(path, "w") as file:
        file["rectify_map"] = table
    return path


def torch_voxel_grid(events, bins, height, width):
    """A normalized grid in whole-array torch operations, as training scripts make it."""
    x, y = torch.from_numpy(events["x"]), torch.from_numpy(events["y"])
    t = torch.from_numpy((events["t"] - events["t"][0]).astype(np.float32))
    t = t * (bins - 1) / t[-1]
    sign = torch.from_numpy(events["p"].astype(np.float32)) * 2 - 1
    grid = torch.zeros(bins * height * width)

    def neighbours(coordinate, extent):
        for cell in (coordinate.floor(), coordinate.floor() + 1):
            inside = (cell >= 0) & (cell < extent)
            yield cell.long().clamp_(0, extent - 1), (1 - (cell - coordinate).abs()) * inside

    columns, rows = list(neighbours(x, width)), list(neighbours(y, height))
    for plane, in_plane in neighbours(t, bins):
        for row, in_row in rows:
            start, weight = (plane * height + row) * width, sign * in_plane * in_row
            for column, in_column in columns:
                grid.index_add_(0, start + column, weight * in_column)
    used = grid.nonzero().squeeze(1)
    values = grid[used]
    grid[used] = (values - values.mean()) / values.std()
    return grid.view(bins, height, width)
