"""Stereo matching from two event cameras: left and right voxel grids, with disparity as the label.

    python examples/stereo_events.py [SEQUENCE]

SEQUENCE is a folder in DSEC's layout; without it, a small synthetic one is made.

    events/left/events.h5    events/left/rectify_map.h5
    events/right/events.h5   events/right/rectify_map.h5
    disparity/timestamps.txt disparity/event/*.png    (16 bits: disparity times 256, 0 where unknown)
"""

import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from PIL import Image

import batchwell

DURATION_US = 50_000


class StereoSequence(torch.utils.data.Dataset):
    def __init__(self, folder, bins=15):
        times = np.loadtxt(folder / "disparity/timestamps.txt", np.int64, ndmin=1)
        labels = sorted((folder / "disparity/event").glob("*.png"))
        if len(labels) != len(times):
            raise ValueError(f"{folder} has {len(labels)} disparity maps for {len(times)} timestamps")
        # The first map has no events before it. Its time and its label go together, so all stays aligned.
        times, self.labels = times[1:], labels[1:]
        grid = batchwell.events.VoxelGrid(bins, *self.disparity(0).shape, truncate=True)
        self.cameras = {
            side: batchwell.events.Windows(
                folder / "events" / side / "events.h5",
                DURATION_US,
                ends_us=times,
                rectify_map=folder / "events" / side / "rectify_map.h5",
                transform=grid,
            )
            for side in ("left", "right")
        }

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        grids = {side: windows[index] for side, windows in self.cameras.items()}
        return {**grids, "disparity": self.disparity(index)}

    def disparity(self, index):
        return (
            batchwell.images.decode(self.labels[index], mode="unchanged").squeeze().astype(np.float32) / 256
        )


def write_sequence(folder, frames=7, height=24, width=64, t_offset=49_599_300_523):
    """Random dots that come closer: before frame n, the right camera sees them n pixels further left."""
    random = np.random.default_rng(0)
    t = np.sort(random.integers(0, frames * DURATION_US, 400 * frames))
    x, y, p = (random.integers(low, high, len(t)) for low, high in [(frames, width), (0, height), (0, 2)])
    for side, columns in [("left", x), ("right", x - (t // DURATION_US + 1))]:
        (camera := folder / "events" / side).mkdir(parents=True)
        with h5py.File(camera / "events.h5", "w") as file:
            file["events/x"], file["events/y"] = columns.astype(np.uint16), y.astype(np.uint16)
            file["events/p"], file["events/t"] = p.astype(np.uint8), t.astype(np.uint32)
            file["t_offset"] = t_offset
        with h5py.File(camera / "rectify_map.h5", "w") as file:
            file["rectify_map"] = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1) + 0.25
    (folder / "disparity/event").mkdir(parents=True)
    np.savetxt(folder / "disparity/timestamps.txt", t_offset + DURATION_US * np.arange(frames), "%d")
    for frame in range(frames):
        picture = Image.fromarray(np.full((height, width), 256 * frame, np.uint16))
        picture.save(folder / f"disparity/event/{2 * frame:06}.png")
    return folder


def match(left, right, largest=16):
    """The one shift that lines each pair of grids up best. A real model goes here."""
    scores = [(left * right.roll(shift, -1)).sum((1, 2, 3)) for shift in range(largest)]
    return torch.stack(scores).argmax(0)


def main(folder):
    errors = []
    with batchwell.DataLoader(
        StereoSequence(folder), batch_size=2, shuffle=True, seed=0, num_workers=2
    ) as loader:
        for batch in loader:
            error = match(batch["left"], batch["right"])[:, None, None] - batch["disparity"]
            errors.append(error[batch["disparity"] > 0].abs().mean())
    mean = torch.stack(errors).mean().item()
    print(f"{len(errors)} batches, mean disparity error {mean:.2f} pixels")
    return mean


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if sys.argv[1:] else write_sequence(Path(scratch)))
