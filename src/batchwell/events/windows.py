"""A dataset of time windows of one recording."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from batchwell.base.blocks import Blocks
from batchwell.base.errors import DataError
from batchwell.base.joined import Joined
from batchwell.base.scope import transforming
from batchwell.base.source import BatchRequest, Source
from batchwell.base.wrappers import Leaves
from batchwell.events.loops import loops
from batchwell.events.recording import Column, Events, Recording
from batchwell.events.voxel_grid import VoxelGrid
from batchwell.hdf5 import Dataset, File
from batchwell.storage.by_field import Transform, by_field
from batchwell.storage.read_ahead import Ranges
from batchwell.storage.url import StorageOptions, Url, as_url

_BLOCK_OVER_SHARED = 8


class Windows(Source):
    """Sample i is the events with `ends_us[i] - duration_us <= t < ends_us[i]`, as in `Recording.between`.

    Without `ends_us`, windows follow each other from the start of the recording for as long as a whole one
    fits. No window is ever dropped: one that reaches outside the recording raises ValueError, or with `clip`
    is cut to the part inside. `rectify_map[y, x]` replaces each raw pixel by its float32 (x, y); give an
    array of shape (height, width, 2), or an HDF5 file with a `rectify_map` dataset. Both files may be URLs,
    which `storage_options` give access to. `transform` may be a dict, with one for some of x, y, p and t.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        duration_us: int,
        ends_us: npt.ArrayLike | None = None,
        rectify_map: npt.ArrayLike | str | os.PathLike[str] | None = None,
        transform: Transform | None = None,
        clip: bool = False,
        *,
        storage_options: StorageOptions | None = None,
    ) -> None:
        if np.ndim(duration_us) or _whole("duration_us", duration_us) <= 0:
            raise ValueError(f"duration_us must be one positive number, not {duration_us}")
        self.duration_us = int(duration_us)
        self.recording = Recording(path, storage_options=storage_options)
        self.rectify_map = None if rectify_map is None else _load_map(rectify_map, storage_options)
        self.transform = by_field(transform)
        self.ends_us: range | npt.NDArray[np.int64]
        if ends_us is None:
            self.ends_us = self._back_to_back(clip)
        else:
            self.ends_us = _whole("ends_us", ends_us)
            self._check_ends(self.ends_us, clip)

    def __len__(self) -> int:
        return len(self.ends_us)

    def __getitem__(self, index: int) -> Any:
        return self._transformed(self._events(index))

    def __repr__(self) -> str:
        return f"<Windows: {len(self)} of {self.duration_us} µs in {self.recording.path}>"

    def sample_name(self, index: int) -> str:
        """The file and the window's times."""
        end = int(self.ends_us[index])
        return f"{self.recording.path}, {end - self.duration_us} to {end} µs"

    def stored_blocks(self) -> Blocks:
        """Windows that are near in time, as if the events came at an even rate."""
        recording, ends = self.recording, self.ends_us
        if not len(ends) or not len(recording):
            return Blocks.apart(len(ends))
        offsets, span_us = None, ends[-1] - ends[0]
        if not isinstance(ends, range):
            offsets, span_us = ends, int(np.ptp(ends))
        stride_us = max(span_us / max(len(ends) - 1, 1), 1)
        events_per_us = len(recording) / (recording.end_us - recording.start_us)
        # Neighbouring blocks share a chunk and the overlap of two windows, so a block is several times those.
        shared_us = recording.chunk_events / events_per_us + max(self.duration_us - stride_us, 0)
        per_block = math.ceil(_BLOCK_OVER_SHARED * shared_us / stride_us)
        sample_bytes = (stride_us + shared_us / per_block) * events_per_us * recording.event_bytes
        return Blocks(len(ends), per_block, sample_bytes, offsets)

    def read_batch(self, request: BatchRequest) -> Any | None:
        """Under a `VoxelGrid`, each grid is written straight into the batch."""
        if type(self.transform) is not VoxelGrid:
            return None
        return _filled_grids(self.transform, request, lambda row, index: self._events(index))

    def joined(self, leaves: Leaves) -> Joined | None:
        """Where all are windows of recordings."""
        if all(type(other).read_batch is Windows.read_batch for other in leaves.datasets):
            return _JoinedWindows(leaves)
        return None

    def expect(self, indices: npt.NDArray[np.int64]) -> Iterator[Ranges]:
        """The chunks of each window."""
        for index in indices.tolist():
            yield from self.recording.expect(*self._window(index))

    @property
    def is_remote(self) -> bool:
        """Whether the recording lies behind a URL."""
        return isinstance(self.recording.path, Url)

    @property
    def runs_user_code(self) -> bool:
        """A `VoxelGrid` is our own, and draws nothing."""
        return self.transform is not None and type(self.transform) is not VoxelGrid

    def _back_to_back(self, clip: bool) -> range:
        last_end = self.recording.end_us
        if clip:
            last_end += self.duration_us - 1
        return range(self.recording.start_us + self.duration_us, last_end + 1, self.duration_us)

    def _check_ends(self, ends: npt.NDArray[np.int64], clip: bool) -> None:
        if ends.ndim != 1:
            raise ValueError(f"ends_us must be a list of times, not of shape {ends.shape}")
        recording = self.recording
        outside = np.flatnonzero((ends - self.duration_us < recording.start_us) | (ends > recording.end_us))
        if clip or not len(outside):
            return
        others = f" So are {len(outside) - 1} others." if len(outside) > 1 else ""
        raise ValueError(
            f"{self.sample_name(outside[0])}: window {outside[0]} is outside the recording, which runs "
            f"from {recording.start_us} to {recording.end_us} µs, with t_offset included.{others} "
            "Leave out those times and their labels, or pass clip=True."
        )

    def _clipped(self, time_us: int) -> int:
        return min(max(time_us, self.recording.start_us), self.recording.end_us)

    def _window(self, index: int) -> tuple[int, int]:
        end = int(self.ends_us[operator.index(index)])
        return self._clipped(end - self.duration_us), self._clipped(end)

    def _events(self, index: int) -> Events:
        events = self.recording.between(*self._window(index))
        if self.rectify_map is not None:
            events["x"], events["y"] = self._rectified(self.rectify_map, events["x"], events["y"], index)
        return events

    def _rectified(
        self, table: npt.NDArray[np.float32], x: Column, y: Column, index: int
    ) -> tuple[Column, Column]:
        height, width, _ = table.shape
        if x.dtype.kind not in "iu" or y.dtype.kind not in "iu":
            raise DataError(
                f"{self.recording.path}: events/x, y: hold {x.dtype}, not the raw pixels that a map needs"
            )
        new_x, new_y = np.empty(len(x), np.float32), np.empty(len(y), np.float32)
        if not loops().rectify(table, x, y, new_x, new_y):
            raise DataError(
                f"{self.sample_name(index)}: events at x {x.min()} to {x.max()}, y {y.min()} to {y.max()} "
                f"lie outside the rectify map of height {height} and width {width}"
            )
        return new_x, new_y


class _JoinedWindows(Joined):
    """Recordings under equal voxel grids."""

    def read_batch(self, request: BatchRequest) -> Any | None:
        samples = self.leaves.samples(request.indices)
        grid = samples[0][0].transform
        if type(grid) is not VoxelGrid or any(grid != windows.transform for windows, _ in samples):
            return None

        def events_at(row: int, place: int) -> Any:
            windows, index = samples[row]
            return windows._events(index)

        return _filled_grids(grid, request, events_at)


def _filled_grids(grid: VoxelGrid, request: BatchRequest, events_at: Callable[[int, int], Events]) -> Any:
    """`events_at` takes a sample's row and index."""
    grids = request.empty((len(request.indices), *grid.shape), np.float32)
    for row, index in request.samples():
        events = events_at(row, index)
        with transforming():
            grid.fill(grids[row], events)
    return torch.from_numpy(grids)


def _whole(name: str, values: npt.ArrayLike) -> npt.NDArray[np.int64]:
    """`np.loadtxt` gives floats; they are exact up to 2**53."""
    array = np.asarray(values)
    if array.dtype == np.float64:
        is_whole = bool(((array == np.round(array)) & (abs(array) <= 2**53)).all())
    else:
        is_whole = array.dtype.kind in "iu"
    if not is_whole:
        raise ValueError(f"{name} must be whole microseconds, as integers or float64")
    return array.astype(np.int64)


def _load_map(
    source: npt.ArrayLike | str | os.PathLike[str], storage_options: StorageOptions | None
) -> npt.NDArray[np.float32]:
    if isinstance(source, str | os.PathLike):
        source = _read_map(as_url(source, storage_options) or source)
    table = np.asarray(source).astype(np.float32, order="C")
    if table.ndim != 3 or table.shape[2] != 2:
        raise ValueError(f"rectify_map must have the shape (height, width, 2), not {table.shape}")
    loops()  # once here, and not in every forked worker of every epoch
    return table


def _read_map(path: str | os.PathLike[str]) -> npt.NDArray[Any]:
    with File(path) as file:
        dataset = file.get("rectify_map")
        if not isinstance(dataset, Dataset):
            raise DataError(f"{path}: there is no dataset 'rectify_map'. It holds: {', '.join(file)}")
        if dataset.ndim != 3 or dataset.shape[2] != 2:
            raise DataError(f"{path}: rectify_map: its shape {dataset.shape} is not (height, width, 2)")
        return np.asarray(dataset)
