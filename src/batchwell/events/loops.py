"""Choosing between the loops that Numba compiles and their NumPy forms."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from types import ModuleType

import numpy as np

from batchwell.events import numpy_kernels


@functools.cache
def loops() -> ModuleType:
    """`kernels`, compiled for the usual types of events, or else `numpy_kernels`."""
    if importlib.util.find_spec("numba") is None:
        return numpy_kernels
    kernels = importlib.import_module("batchwell.events.kernels")
    grid, column, pixels = np.zeros((1, 1, 2), np.float32), np.zeros(1, np.float32), np.zeros(1, np.uint16)
    kernels.rectify(grid, pixels, pixels, column, column)
    kernels.spread(grid, column, column, column > 0, np.zeros(1, np.int64), 0.0, 1.0, False)
    kernels.standardize(column)
    return kernels
