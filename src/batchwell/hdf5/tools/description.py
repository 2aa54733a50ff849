"""What an HDF5 file holds, how well each dataset will load, and the code that loads it."""

from __future__ import annotations

import math
from typing import Any

from batchwell.base.errors import DataError
from batchwell.hdf5.index.survey import Survey
from batchwell.hdf5.library import H5Id, blaming, h5py
from batchwell.hdf5.reading.filters import missing_filter
from batchwell.hdf5.reading.handles import open_version, version_of
from batchwell.hdf5.reading.waste import row_waste
from batchwell.storage.block_cache import cache_size
from batchwell.storage.progress_bar import with_progress

Facts = dict[str, Any]


def describe_file(path: str, axis: int | None = None) -> Facts:
    """JSON-able facts. `axis` runs over samples: by default the first, and in a MATLAB file the last."""
    version = version_of(path)
    datasets, problems = [], []
    with open_version(version) as h5:
        if axis is None:
            with version.stream() as file:
                axis = -1 if file.read(10) == b"MATLAB 7.3" else 0
        survey = Survey(version, h5)
        for name, item in with_progress(survey.everything(), "reading the index", "object"):
            try:
                if isinstance(item, DataError):
                    raise item
                if isinstance(item, h5py.h5d.DatasetID):
                    datasets.append(_describe_dataset(survey, item, name, axis))
            except DataError as error:
                problems.append(str(error))
    if version.is_remote:
        version.check(path)
    return {
        "kind": "hdf5",
        "path": path,
        "bytes": version.size,
        "axis": axis,
        "datasets": datasets,
        "problems": problems,
        "cache_size": cache_size(),
    }


def _describe_dataset(survey: Survey, dataset: H5Id, name: str, axis: int) -> Facts:
    path = survey.version.path
    layout = survey.describe(dataset, name)[1]
    with blaming(path, name):
        dtype, stored = dataset.dtype, dataset.get_storage_size()
        is_packed = any(h5py.h5a.exists(dataset, each) for each in (b"scale_factor", b"add_offset"))
    encoding, short_name = layout.encoding, name.lstrip("/")
    lacking = missing_filter(encoding.filters)
    if lacking:
        read_path = "unreadable"
    elif encoding.obstacle:
        read_path = "h5py"
    else:
        read_path = "direct"
    if -len(layout.shape) <= axis < len(layout.shape):
        rows = layout.shape[axis]
        waste = round(row_waste(layout.shape, layout.chunks, axis), 2)
        code = _rows_code(path, short_name, axis, is_packed)
    else:
        rows, waste = None, 1.0
        code = f"value = batchwell.hdf5.File({path!r})[{short_name!r}][()]"
    return {
        "name": short_name,
        "shape": list(layout.shape),
        "dtype": "text" if h5py.check_string_dtype(dtype) else str(dtype),
        "storage": encoding.storage,
        "chunks": list(layout.chunks) or None,
        "filters": [each.name for each in encoding.filters],
        "bytes": math.prod(layout.shape) * dtype.itemsize,
        "stored_bytes": stored,
        "rows": rows,
        "packed": is_packed,
        "read_path": read_path,
        "reason": lacking or encoding.obstacle,
        "read_waste": waste,
        "code": code,
    }


def _rows_code(path: str, fields: Any, axis: int, is_packed: bool) -> str:
    arguments = f"{path!r}, {fields!r}"
    if axis:
        arguments += f", axis={axis}"
    if is_packed:
        arguments += ", decode_cf=True"
    return f"dataset = batchwell.hdf5.Rows({arguments})"
