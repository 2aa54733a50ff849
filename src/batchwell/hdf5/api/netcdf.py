"""Datasets that netCDF shows otherwise than HDF5 holds them."""

from __future__ import annotations

import contextlib
import posixpath

import numpy as np

from batchwell.base.errors import DataError
from batchwell.hdf5.library import H5PY_ERRORS, H5Object, blaming

_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"


def require_whole_variable(dataset: H5Object, path: str, name: str) -> None:
    """Raises for a dimension without values, and for a variable whose last steps were never written."""
    with blaming(path, name):
        if _is_bare_dimension(dataset):
            raise DataError(
                f"{path}: {name}: this is only a dimension, and has no values{_namesake(dataset)}"
            )
        for axis, most in enumerate(dataset.maxshape or ()):
            if most is not None:
                continue
            for dimension in _dimensions_along(dataset, axis):
                if (length := _length_of(dimension)) > dataset.shape[axis]:
                    raise DataError(
                        f"{path}: {name}: only {dataset.shape[axis]:,} of the {length:,} steps of its "
                        f"dimension {dimension.name} were written. `nccopy SRC DST` fills in the rest."
                    )


def _dimensions_along(dataset: H5Object, axis: int) -> list[H5Object]:
    """A coordinate variable is its own first dimension."""
    if not dataset.is_scale:
        return list(dataset.dims[axis].values())
    if axis == 0:
        return [dataset]
    return []


def _length_of(dimension: H5Object) -> int:
    """Each variable grows by itself, and netCDF goes by the longest."""
    lengths = [0]
    if not _is_bare_dimension(dimension):
        lengths.append(dimension.shape[0])
    for reference, axis in dimension.attrs.get("REFERENCE_LIST", ()):
        with contextlib.suppress(*H5PY_ERRORS, IndexError):  # a variable that was deleted stays in the list
            lengths.append(dimension.file[reference].shape[axis])
    return max(lengths)


def _namesake(dimension: H5Object) -> str:
    """A variable that has a dimension's name, but is not its coordinate, is stored under another."""
    stored = f"_nc4_non_coord_{posixpath.basename(dimension.name)}"
    if stored in dimension.parent:
        return f". The variable of that name is stored as {stored}."
    return ""


def _is_bare_dimension(dataset: H5Object) -> bool:
    return _BARE_DIMENSION in str(np.ravel(dataset.attrs.get("NAME", "")).tolist())
