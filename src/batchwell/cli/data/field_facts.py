"""What `inspect` says about tar shards or Parquet files."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import default_collate

import batchwell
from batchwell import DataError, StorageUnavailable
from batchwell.cli.data.field_choice import are_pictures, columns_of, picture_size, usual_fields
from batchwell.cli.data.kinds import LOOKED_AT, Data, Kind, spread
from batchwell.cli.data.script import NO_SCRIPT, Script, call, closing_lines, in_bytes, table_lines
from batchwell.cli.data.source_facts import transform_to_one_size
from batchwell.storage.block_cache import cache_size
from batchwell.tar.samples import endings_of

Facts = dict[str, Any]

_MOST_SHOWN = 40
_SOURCE_NAMES = {Kind.TAR: "tar.Samples", Kind.PARQUET: "parquet.Rows"}
_TYPE_NAMES = {"NoneType": "null", "str": "text", "int": "integer"}


@dataclass
class _Field:
    """The values that were read of one field."""

    name: str
    values: list[Any] = field(default_factory=list)
    sizes: list[tuple[int, int]] = field(default_factory=list)
    """Height and width, if they are pictures."""

    @property
    def most_bytes(self) -> int:
        return max(map(_bytes_of, self.values), default=0)

    @property
    def stacks(self) -> bool:
        """Whether default collation takes the values, once pictures are brought to one size."""
        if any(value is None for value in self.values):
            return False
        try:
            default_collate(self.values)
        except (TypeError, ValueError, RuntimeError, KeyError, OverflowError):
            return False
        return True

    @property
    def description(self) -> str:
        if self.sizes:
            height, width = map(statistics.median_low, zip(*self.sizes, strict=True))
            return f"pictures, median {width} x {height}"
        if len({np.shape(value) for value in self.values if isinstance(value, np.ndarray)}) > 1:
            return "arrays of several shapes"
        return " or ".join(dict.fromkeys(map(_type_of, self.values)))


def describe(data: Data) -> Facts:
    """JSON-able facts, with the code that loads the data."""
    facts: Facts = {"kind": data.kind.value, "path": data.name, "files": len(data.files), "notes": []}
    if data.kind is Kind.TAR:
        source, names, indices = _opened_shards(data, facts)
    else:
        source, names, indices = _opened_parquet(data, facts)
    fields, bad = _read(source, names, indices)
    facts |= {"samples": len(source), "looked_at": len(indices), "bad": bad}
    facts["fields"] = [
        {"name": each.name, "holds": each.description, "median_bytes": _median_bytes(each)} for each in fields
    ]
    return facts | _script_facts(data, fields, facts)


def render(facts: Facts) -> str:
    """The text for what `describe` gave."""
    lines = [f"{facts['path']}: {facts['kind']}, {facts['samples']:,} samples, files: {facts['files']:,}"]
    if "endings" in facts:
        counts = [f"{count:,} {ending}" for ending, count in facts["endings"].items()]
        lines.append(f"  members     {', '.join(counts[:_MOST_SHOWN])}")
    if "row_groups" in facts:
        lines.append(
            f"  row groups  {facts['row_groups']:,}, decoded about {in_bytes(facts['cache_needed'])}"
        )
    if facts.get("classes"):
        lines.append(f"  classes     {len(facts['classes']):,}, the first {facts['classes'][0]}")
    rows = [[each["name"], each["holds"], in_bytes(each["median_bytes"])] for each in facts["fields"]]
    lines += ["", f"In {facts['looked_at']} of the samples:"]
    lines += table_lines([["field", "holds", "median size"], *rows[:_MOST_SHOWN]])
    if len(rows) > _MOST_SHOWN:
        lines.append(f"... and {len(rows) - _MOST_SHOWN:,} more, which --json lists")
    if facts["bad"]:
        lines.append(f"Bad: {len(facts['bad'])}, such as {facts['bad'][0]}. batchwell verify lists them all.")
    return "\n".join(lines + closing_lines(facts["notes"], facts["script"]))


def _opened_shards(data: Data, facts: Facts) -> tuple[Any, list[str], list[int]]:
    """The source, its fields, and the samples to look at."""
    whole = batchwell.tar.Samples(data.files, "__key__", index=data.options.get("index"))
    facts["endings"] = whole.endings
    names = data.options.get("fields") or usual_fields(whole)
    if not names:
        facts["notes"].append("No ending is common to most samples. It starts at the first dot of a name.")
        return whole, [], []
    source = batchwell.tar.Samples(data.files, names, index=data.options.get("index"))
    if source.is_remote and "index" not in data.options:
        facts["notes"].append("To spare other machines the indexing, run `batchwell index` and pass index=.")
    return source, names, spread(len(source))


def _opened_parquet(data: Data, facts: Facts) -> tuple[Any, list[str], list[int]]:
    """As `_opened_shards`. Only the first rows are looked at, since each row group is decoded whole."""
    names = data.options.get("fields") or columns_of(data.files[0])
    source = batchwell.parquet.Rows(data.files, names)
    blocks = source.stored_blocks()
    sizes = np.multiply(blocks.samples, blocks.sample_bytes)
    facts |= {"row_groups": len(sizes), "classes": source.classes}
    facts |= {"cache_needed": round(sizes.sum()), "cache_size": cache_size()}
    if 8 * sizes.max(initial=0) > cache_size() and sizes.sum() > cache_size():
        facts["notes"].append("The cache holds few row groups of this size. Smaller ones would mix better.")
    return source, names, list(range(min(len(source), LOOKED_AT)))


def _read(source: Any, names: list[str], indices: list[int]) -> tuple[list[_Field], list[str]]:
    """The fields of the samples that can be read, and an error for each other sample."""
    samples, bad = {}, {}
    for index in indices:
        try:
            samples[index] = source[index]
        except StorageUnavailable:
            raise
        except DataError as error:
            bad[index] = str(error)
    fields = [_Field(name, [each[place] for each in samples.values()]) for place, name in enumerate(names)]
    for each in fields:
        if not are_pictures(each.values):
            continue
        for index, value in zip(samples, each.values, strict=True):
            try:
                each.sizes.append(picture_size(value or b"", each.name))
            except DataError as error:
                bad[index] = f"{source.sample_name(index)}, {error}"
        each.values = [value or b"" for value in each.values]  # a picture that is null is a bad sample
    return fields, list(bad.values())


def _script_facts(data: Data, fields: list[_Field], facts: Facts) -> dict[str, str]:
    """The largest field is what the data is about. Others that would keep it from stacking are left out."""
    if not fields or not fields[0].values:
        return NO_SCRIPT
    largest = max(fields, key=lambda each: each.most_bytes)
    if largest.stacks and "fields" not in data.options:
        if left_out := [each.name for each in fields if not each.stacks]:
            facts["notes"].append(
                f"Left out, since default collation does not take them: {', '.join(left_out)}."
            )
        fields = [each for each in fields if each.stacks]
    arguments = [repr(data.paths), repr([each.name for each in fields])]
    sample_bytes, transforms = 0, []
    for each in fields:
        size = each.most_bytes
        if each.sizes:
            code, size = transform_to_one_size(each.sizes)
            transforms.append(f"{each.name!r}: {code}")
        sample_bytes += size
    if len(transforms) > 1:
        facts["notes"].append(
            "Each picture is resized by itself. A mask needs its picture's steps: see targets.md."
        )
    if transforms:
        arguments.append(f"transform={{{', '.join(transforms)}}}")
    if "index" in data.options:
        arguments.append(f"index={data.options['index']!r}")
    return Script(
        call(_SOURCE_NAMES[data.kind], *arguments),
        sample_bytes,
        stacks=all(each.stacks for each in fields),
        has_bad_samples=bool(facts["bad"]) or _some_lack_a_field(fields, facts),
        window=cache_size() // 2 if facts.get("cache_needed", 0) > cache_size() else None,
    ).facts()


def _some_lack_a_field(fields: list[_Field], facts: Facts) -> bool:
    counts = facts.get("endings", {})
    having = (sum(counts.get(ending, 0) for ending in endings_of(each.name)) for each in fields)
    return any(0 < count < facts["samples"] for count in having)


def _type_of(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} arrays of {'x'.join(map(str, value.shape))}"
    return _TYPE_NAMES.get(type(value).__name__, type(value).__name__)


def _bytes_of(value: Any) -> int:
    """Roughly. A nested value counts as small: it is seldom what the data is about."""
    if isinstance(value, bytes | str):
        return len(value)
    return int(getattr(value, "nbytes", 8))


def _median_bytes(each: _Field) -> int:
    return statistics.median_low(map(_bytes_of, each.values or [b""]))
