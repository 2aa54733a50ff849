"""What `inspect` says about HDF5 files."""

from __future__ import annotations

import shlex
from typing import Any

from batchwell.cli.data.hdf5_script import Choice, choose_script
from batchwell.cli.data.kinds import Data
from batchwell.cli.data.script import closing_lines, in_bytes, table_lines
from batchwell.hdf5.reading.waste import WASTEFUL
from batchwell.hdf5.tools.description import describe_file
from batchwell.storage.paths import expand_paths

Facts = dict[str, Any]

_MOST_SHOWN = 40
_LONGEST_TYPE = 24


def describe(data: Data, axis: int | None) -> Facts:
    """JSON-able facts of the first file, with the code that loads all. `axis` runs over samples."""
    files = data.files
    if data.path.is_dir():  # which may hold several endings
        files = expand_paths(data.paths)
    facts = describe_file(files[0], axis)
    facts.update(paths=data.paths, files=len(files))
    for dataset in facts["datasets"]:
        if dataset["read_path"] == "unreadable":
            dataset["code"] = ""
    choice = choose_script(facts)
    wasteful = (each for each in choice.read_by_rows if each["filters"] and each["read_waste"] >= WASTEFUL)
    cache_needed = sum(each["bytes"] * choice.samples // each["rows"] for each in wasteful)
    notes = _notes_on_files(len(files), choice) + list(dict.fromkeys(choice.notes))
    notes += _packing_notes(facts["datasets"])
    return facts | choice.code | {"notes": notes, "cache_needed": cache_needed}


def render(facts: Facts) -> str:
    """The text for what `describe` gave."""
    datasets, axis = facts["datasets"], facts["axis"]
    lines = [f"{facts['path']}: HDF5, {in_bytes(facts['bytes'])}, datasets: {len(datasets):,}", ""]
    lines += _table(datasets[:_MOST_SHOWN])
    if len(datasets) > _MOST_SHOWN:
        lines.append(f"... and {len(datasets) - _MOST_SHOWN:,} more, which --json lists")
    lines += ["", f"Waste is bytes decoded for each byte returned, when one row along axis {axis} is read."]
    lines += _cache_advice(facts)
    lines += [f"Cannot be read: {problem}" for problem in facts["problems"][:_MOST_SHOWN]]
    return "\n".join(lines + closing_lines(facts["notes"], facts["script"]))


def _notes_on_files(count: int, choice: Choice) -> list[str]:
    if count == 1:
        return []
    if choice.read_by_rows:
        return [f"This is the first of {count:,} files. The code reads all of them."]
    return [f"This is the first of {count:,} files. The code reads only that one."]


def _packing_notes(datasets: list[Facts]) -> list[str]:
    names = [each["name"] for each in datasets if each["packed"]]
    if not names:
        return []
    return [
        f"Packed with a scale or an offset: {', '.join(names[:_MOST_SHOWN])}. Only hdf5.Rows(decode_cf=True) "
        "gives their real values; all else gives the stored numbers."
    ]


def _table(datasets: list[Facts]) -> list[str]:
    rows = [["dataset", "shape", "type", "chunks", "filters", "waste", "read path"], *map(_cells, datasets)]
    return table_lines(rows)


def _cells(dataset: Facts) -> list[str]:
    dtype, read_path = dataset["dtype"], dataset["read_path"]
    if len(dtype) > _LONGEST_TYPE:
        dtype = "compound"
    if dataset["packed"]:
        dtype += ", packed"
    if dataset["reason"]:
        read_path += f" ({dataset['reason']})"
    return [
        dataset["name"],
        "x".join(map(str, dataset["shape"])) or "scalar",
        dtype,
        "x".join(map(str, dataset["chunks"] or ())) or dataset["storage"],
        "+".join(dataset["filters"]) or "none",
        f"{dataset['read_waste']:,.0f}x",
        read_path,
    ]


def _cache_advice(facts: Facts) -> list[str]:
    needed, room = facts["cache_needed"], facts["cache_size"]
    if not needed:
        return []
    lines = [
        "Shuffled rows are fast only from the shared cache. "
        f"They need {in_bytes(needed)} of decoded chunks, and the cache holds {in_bytes(room)}."
    ]
    if needed > room:
        command = f"batchwell rechunk {shlex.quote(facts['path'])} DST"
        if facts["axis"]:
            command += f" --axis={facts['axis']}"
        lines.append(f"Write a copy that needs none:  {command}")
    return lines
