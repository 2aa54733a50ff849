"""Event-camera recordings in the DSEC layout: time windows and voxel grids."""

from batchwell.events.recording import Recording
from batchwell.events.voxel_grid import VoxelGrid
from batchwell.events.windows import Windows

__all__ = ["Recording", "VoxelGrid", "Windows"]
