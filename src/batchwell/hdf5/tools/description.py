"""What an HDF5 file holds, how well each dataset will load, and the code that loads it."""

from __future__ import annotations

import math
import posixpath
from collections import Counter, defaultdict
from typing import Any

from batchwell.base.errors import DataError
from batchwell.hdf5.index.survey import Survey
from batchwell.hdf5.library import H5Id, blaming, h5py, open_h5
from batchwell.hdf5.reading.filters import missing_filter
from batchwell.hdf5.reading.handles import version_of
from batchwell.hdf5.reading.waste import WASTEFUL, row_waste
from batchwell.storage.block_cache import cache_size
from batchwell.storage.progress_bar import with_progress

Facts = dict[str, Any]

_MANY_KEYS = 8  # members of one kind that make a group look like a keyed store


def describe_file(path: str, axis: int | None = None) -> Facts:
    """JSON-able facts. `axis` runs over samples: by default the first, and in a MATLAB file the last."""
    version = version_of(path)
    datasets, problems = [], []
    with open_h5(version.path) as h5:
        if axis is None:
            with open(version.path, "rb") as file:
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
    code, by_rows = _suggest(path, datasets, axis)
    wasteful = sum(each["bytes"] for each in by_rows if each["filters"] and each["read_waste"] >= WASTEFUL)
    return {
        "kind": "hdf5",
        "path": path,
        "bytes": version.size,
        "axis": axis,
        "datasets": datasets,
        "problems": problems,
        "cache_needed": wasteful,
        "cache_size": cache_size(),
        "code": code,
    }


def _describe_dataset(survey: Survey, dataset: H5Id, name: str, axis: int) -> Facts:
    path = survey.version.path
    layout = survey.describe(dataset, name)[1]
    with blaming(path, name):
        dtype, stored = dataset.dtype, dataset.get_storage_size()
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
        code = _rows_code(path, short_name, axis)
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
        "read_path": read_path,
        "reason": lacking or encoding.obstacle,
        "read_waste": waste,
        "code": code,
    }


def _suggest(path: str, datasets: list[Facts], axis: int) -> tuple[str, list[Facts]]:
    """The likeliest way to load the file, and the datasets that it reads by rows."""
    names = {each["name"] for each in datasets}
    if names >= {f"events/{column}" for column in "xypt"}:
        return f"dataset = batchwell.events.Windows({path!r}, duration_us=50_000)", []
    if (group := _keyed_group(datasets)) is not None:
        return f"dataset = batchwell.hdf5.Keyed({path!r}{f', group={group!r}' if group else ''})", []
    with_rows = [each for each in datasets if each["rows"] and each["read_path"] != "unreadable"]
    if not with_rows:
        return f"file = batchwell.hdf5.File({path!r})", []
    largest = max(with_rows, key=lambda each: each["bytes"])
    place = largest["rows"], posixpath.dirname(largest["name"])
    fields = [each for each in with_rows if (each["rows"], posixpath.dirname(each["name"])) == place]
    fields.sort(key=lambda each: -each["bytes"])
    listed = [each["name"] for each in fields]
    return _rows_code(path, listed if listed[1:] else listed[0], axis), fields


def _keyed_group(datasets: list[Facts]) -> str | None:
    """The group whose many members are built alike, if those hold most of the file's datasets."""
    contents: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for each in datasets:
        parts = each["name"].split("/")
        kind = "opaque" if each["dtype"].startswith("|V") else each["dtype"]  # of whatever length
        for depth, member in enumerate(parts):
            form = (*parts[depth + 1 :], len(each["shape"]), kind)
            contents["/".join(parts[:depth])][member].append(form)
    for group, members in contents.items():
        form, count = Counter(map(tuple, members.values())).most_common(1)[0]
        if count >= max(_MANY_KEYS, 0.9 * len(members)) and 2 * count * len(form) > len(datasets):
            return group
    return None


def _rows_code(path: str, fields: Any, axis: int) -> str:
    return f"dataset = batchwell.hdf5.Rows({path!r}, {fields!r}{f', axis={axis}' if axis else ''})"
