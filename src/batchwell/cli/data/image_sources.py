"""What `inspect` and `verify` know about LMDBs, image folders and list files."""

from __future__ import annotations

import collections
import io
import operator
import os
import statistics
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import batchwell
from batchwell import BatchwellWarning, DataError
from batchwell.base.source import Source
from batchwell.libraries.extras import require
from batchwell.lmdb.data_file import is_lmdb

_LOOKED_AT = 64
_LIST_ENDINGS = (".txt", ".csv", ".tsv", ".lst", ".list")
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
_LARGE_SIDE = 1500
# The source of each kind of data, and its argument that the command line can set.
_KINDS = {
    "LMDB": ("lmdb.Records", "database"),
    "image folder": ("images.Folder", None),
    "image list": ("images.List", "root"),
}


def recognise(path: Path) -> bool:
    """Whether `path` may be an LMDB, an image folder or a list file; opening it tells for sure."""
    if path.is_dir():
        return True
    if not path.is_file():
        return False
    if is_lmdb(str(path)) or path.suffix.lower() in (".mdb", ".lmdb", *_LIST_ENDINGS):
        return True
    with path.open("rb") as file:
        start = file.read(4096)
    return bool(start) and b"\0" not in start


def describe(path: Path, **options: str | None) -> dict[str, Any]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BatchwellWarning)
        kind, source, given = _open(path, options)
    rows = _spread(len(source))
    holds_images = _holds_images(source)
    words = [repr(str(path)), *(f"{name}={value!r}" for name, value in given.items())]
    if kind == "LMDB" and holds_images:
        words.append("decode=batchwell.images.decode")
    facts: dict[str, Any] = {
        "kind": kind,
        "path": str(path),
        "samples": len(source),
        "code": f"dataset = batchwell.{_KINDS[kind][0]}({', '.join(words)})",
        "notes": [str(warning.message) for warning in caught if warning.category is BatchwellWarning],
        "looked_at": len(rows),
        **_label_facts(source),
    }
    if kind == "LMDB":
        facts["layout"] = source.layout
        facts["first"] = [source.key(row).decode(errors="backslashreplace") for row in rows[:1]]
    else:
        facts["first"] = [source.sample_name(0)]
    facts.update(_sample_facts(source, rows, holds_images))
    if kind == "image list" and not any(os.path.exists(source.sample_name(row)) for row in rows):
        facts["notes"].append("None of these files exists. Say where the list's paths start with --root.")
    if facts.get("median_width", 0) * facts.get("median_height", 0) > _LARGE_SIDE**2:
        facts["notes"].append("The images are large. A copy resized once would load several times faster.")
    return facts


def render(facts: dict[str, Any]) -> str:
    lines = [f"{facts['path']}: {facts['kind']}, {facts['samples']:,} samples"]
    if "layout" in facts:
        lines.append(f"  keys      {facts['layout']}")
    lines.append(f"  first     {facts['first'][0]}")
    if "classes" in facts:
        names = ", ".join(facts["classes"][:5]) + (", ..." if len(facts["classes"]) > 5 else "")
        lines.append(f"  classes   {len(facts['classes']):,}: {names}")
    if "label_range" in facts:
        lines.append("  labels    {} to {}".format(*facts["label_range"]))
    if "per_label" in facts:
        lines.append("  per label {:,} to {:,} samples".format(*facts["per_label"]))
    lines.append(f"Of {facts['looked_at']} samples spread over it:")
    if "median_bytes" in facts:
        lines.append(f"  size      median {facts['median_bytes']:,} bytes")
    if "formats" in facts:
        lines.append(
            "  formats   " + ", ".join(f"{count} {name}" for name, count in facts["formats"].items())
        )
        lines.append(f"  pixels    median {facts['median_width']} x {facts['median_height']}")
    if "samples_per_second" in facts:
        work = "read and decoded" if "formats" in facts else "read"
        lines.append(f"  speed     about {facts['samples_per_second']:,} a second on one core, {work}")
    if facts["bad"]:
        lines.append(f"  bad       {len(facts['bad'])}, such as {facts['bad'][0]}")
        lines.append("            batchwell verify lists them all")
    lines += [f"Note: {note}" for note in facts["notes"]]
    lines += ["Load it with:", f"  {facts['code']}"]
    return "\n".join(lines)


def open_for_verify(path: Path, **options: str | None) -> Source:
    source = _open(path, options)[1]
    if isinstance(source, batchwell.lmdb.Records) and _holds_images(source):
        source.decode = batchwell.images.decode
    return _ReadAndDrop(source)


class _ReadAndDrop(Source):
    def __init__(self, source: Source) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> int:
        self.source[index]
        return index

    def sample_name(self, index: int) -> str | None:
        return self.source.sample_name(index)


def _open(path: Path, options: dict[str, str | None]) -> tuple[str, Any, dict[str, str]]:
    """The kind of data at `path`, its source, and those of `options` that were given."""
    named_so = (path / "data.mdb").exists() if path.is_dir() else path.suffix.lower() in (".mdb", ".lmdb")
    kind = "LMDB" if named_so or is_lmdb(str(path)) else "image folder" if path.is_dir() else "image list"
    call, option = _KINDS[kind]
    given = {name: value for name, value in options.items() if value is not None}
    if others := given.keys() - {option}:
        raise DataError(f"{path}: --{min(others)} does not apply to an {kind}")
    return kind, operator.attrgetter(call)(batchwell)(path, **given), given


def _spread(length: int) -> list[int]:
    return sorted(set(np.linspace(0, length - 1, min(length, _LOOKED_AT)).astype(int).tolist()))


def _holds_images(source: Any) -> bool:
    if not isinstance(source, batchwell.lmdb.Records):
        return True
    values = (source[row] for row in _spread(len(source)))
    votes = [
        value.startswith(_IMAGE_STARTS)
        or (value[:4], value[8:12]) == (b"RIFF", b"WEBP")
        or value[:6] == b"BM" + len(value).to_bytes(4, "little")
        for value in values
    ]
    return 4 * sum(votes) >= len(votes)


def _label_facts(source: Any) -> dict[str, Any]:
    labels = source.targets
    if labels is None:
        return {}
    facts: dict[str, Any] = {"label_range": [labels.min().item(), labels.max().item()]}
    if source.classes is not None:
        facts["classes"] = source.classes
    if labels.dtype.kind == "i":
        counts = np.unique(labels, return_counts=True)[1]
        facts["per_label"] = [int(counts.min()), int(counts.max())]
    return facts


def _sample_facts(source: Any, rows: list[int], holds_images: bool) -> dict[str, Any]:
    is_records = isinstance(source, batchwell.lmdb.Records)
    decode = batchwell.images.decode if holds_images else None
    sizes, shapes, seconds, bad = [], [], [], []
    formats: collections.Counter[str] = collections.Counter()
    for row in rows:
        start = time.perf_counter()
        try:
            data = source[row] if is_records else source.sample_name(row)
            shapes += [decode(data).shape] if decode else []
        except DataError as error:
            bad.append(f"{source.sample_name(row)}: {error}" if is_records else str(error))
            continue
        seconds.append(time.perf_counter() - start)
        sizes.append(len(data) if is_records else os.path.getsize(data))
        if decode:
            with require("PIL.Image", "images").open(io.BytesIO(data) if is_records else data) as image:
                formats[f"{image.format} {image.mode}"] += 1
    facts: dict[str, Any] = {"bad": bad}
    if sizes:
        facts["median_bytes"] = statistics.median_low(sizes)
        facts["samples_per_second"] = round(float(f"{len(seconds) / sum(seconds):.2g}"))
    if shapes:
        facts["formats"] = dict(formats.most_common())
        facts["median_height"], facts["median_width"], _ = map(
            statistics.median_low, zip(*shapes, strict=True)
        )
    return facts
