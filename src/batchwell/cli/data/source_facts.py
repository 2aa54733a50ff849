"""What `inspect` says about an LMDB, an image folder or a list of images."""

from __future__ import annotations

import collections
import dataclasses
import io
import re
import statistics
import time
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

import batchwell
from batchwell import BatchwellWarning, DataError, StorageUnavailable
from batchwell.cli.data.kinds import Data, Kind, holds_images, spread
from batchwell.cli.data.places import Place
from batchwell.cli.data.script import NO_SCRIPT, Script, call, closing_lines
from batchwell.libraries.extras import require
from batchwell.lmdb import Records
from batchwell.storage.contents import is_file

if TYPE_CHECKING:
    from batchwell.images import Folder, List

Facts = dict[str, Any]

_SOURCE_NAMES = {Kind.LMDB: "lmdb.Records", Kind.FOLDER: "images.Folder", Kind.LIST: "images.List"}
_USUAL_SIDE = 224
_LARGE_SIDE = 1500
_LABEL_FACTS = ("classes", "label_range", "per_label")


@dataclasses.dataclass
class _Trial:
    """What came of reading some samples. `bad` has an entry for each failure, the others for each success."""

    bad: list[str] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)
    byte_counts: list[int] = dataclasses.field(default_factory=list)
    sizes: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """Height and width, for images."""
    formats: list[str] = dataclasses.field(default_factory=list)


def describe(data: Data) -> Facts:
    """JSON-able facts, with the code that loads the data."""
    if data.kind is Kind.FOLDER:
        return _describe_tree(data)
    facts, trial = _measure(data)
    return facts | _script_facts(data, trial)


def render(facts: Facts) -> str:
    """The text for what `describe` gave."""
    lines = [f"{facts['path']}: {facts['kind']}, {facts['samples']:,} samples"]
    if "layout" in facts:
        lines.append(f"  keys      {facts['layout']}")
    lines += [f"  first     {name}" for name in facts["first"]]
    if "classes" in facts:
        names = facts["classes"][:5]
        if len(facts["classes"]) > 5:
            names.append("...")
        lines.append(f"  classes   {len(facts['classes']):,}: {', '.join(names)}")
    if "label_range" in facts:
        lines.append("  labels    {} to {}".format(*facts["label_range"]))
    if "per_label" in facts:
        lines.append("  per label {:,} to {:,} samples".format(*facts["per_label"]))
    lines.append(f"Of {facts['looked_at']} samples spread over it:")
    if "median_bytes" in facts:
        lines.append(f"  size      median {facts['median_bytes']:,} bytes")
    work = "read"
    if "formats" in facts:
        work = "read and decoded"
        formats = ", ".join(f"{count} {name}" for name, count in facts["formats"].items())
        lines.append(f"  formats   {formats}")
        lines.append(f"  pixels    median {facts['median_width']} x {facts['median_height']}")
    if "samples_per_second" in facts:
        lines.append(f"  speed     about {facts['samples_per_second']:,} a second on one core, {work}")
    if facts["bad"]:
        lines.append(f"  bad       {len(facts['bad'])}, such as {facts['bad'][0]}")
        lines.append("            batchwell verify lists them all")
    return "\n".join(lines + closing_lines(facts["notes"], facts["script"]))


def _describe_tree(data: Data) -> Facts:
    from batchwell.cli.data.splits import find_splits, folders_with_images  # loads the image libraries

    splits = find_splits(data.path)
    if not splits.classes:
        facts, _ = _measure(data)  # raises, unless there are splits that hold their images directly
        facts["notes"].append(
            f"{splits.main} is a split without class folders. List its images in a file for images.List."
        )
        return {name: fact for name, fact in facts.items() if name not in _LABEL_FACTS} | NO_SCRIPT
    main = dataclasses.replace(data, path=splits.main)
    facts, trial = _measure(main)
    if main.path != data.path:
        facts["notes"].append(f"The folders in {data.path} are not classes, so this describes {main.path}.")
    alike = {}
    for name, other in splits.others.items():
        classes = folders_with_images(other)
        if classes and set(classes) <= set(facts["classes"]):
            alike[name] = other
        else:
            facts["notes"].append(f"{other} is left out, because it does not have these class folders.")
    return facts | _script_facts(main, trial, alike)


def _measure(data: Data) -> tuple[Facts, _Trial]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BatchwellWarning)
        source = data.open()
    indices = spread(len(source))
    notes = [str(warning.message) for warning in caught if warning.category is BatchwellWarning]
    facts = {
        "kind": data.kind.value,
        "path": str(data.path),
        "samples": len(source),
        "notes": notes,
        "looked_at": len(indices),
        **_label_facts(source),
    }
    if isinstance(source, Records):
        facts["layout"] = source.layout
        facts["first"] = [source.key(index).decode(errors="backslashreplace") for index in indices[:1]]
        trial = _try_records(source, indices)
    else:
        paths = [source.sample_name(index) for index in indices]
        facts["first"] = paths[:1]
        trial = _try_files(paths)
        if data.kind is Kind.LIST and not any(map(is_file, paths)):
            notes.append("None of these files exists. Say where the list's paths start with --root.")
    facts |= _trial_facts(trial)
    if trial.sizes and facts["median_width"] * facts["median_height"] > _LARGE_SIDE**2:
        notes.append("The images are large. A copy resized once would load several times faster.")
    return facts, trial


def _label_facts(source: Records | Folder | List) -> Facts:
    labels = source.targets
    if labels is None:
        return {}
    facts: Facts = {"label_range": [labels.min().item(), labels.max().item()]}
    if source.classes is not None:
        facts["classes"] = source.classes
    if labels.dtype.kind == "i" and labels.ndim == 1:
        counts = np.unique(labels, return_counts=True)[1]
        facts["per_label"] = [int(counts.min()), int(counts.max())]
    return facts


def _try_records(records: Records, indices: list[int]) -> _Trial:
    trial = _Trial()
    decode = batchwell.images.decode if holds_images(records) else None
    for index in indices:
        start = time.perf_counter()
        try:
            value = records[index]
            if decode is not None:
                trial.sizes.append(decode(value).shape[:2])
        except StorageUnavailable:
            raise
        except DataError as error:
            trial.bad.append(f"{records.sample_name(index)}: {error}")
            continue
        trial.seconds.append(time.perf_counter() - start)
        trial.byte_counts.append(len(value))
        if decode is not None:
            trial.formats.append(_format_of(value))
    return trial


def _try_files(paths: list[str]) -> _Trial:
    from batchwell.images.decoding import decode_encoded, read_file  # loads the image libraries

    trial = _Trial()
    for path in paths:
        start = time.perf_counter()
        try:
            content = read_file(path)
            trial.sizes.append(decode_encoded(content, "RGB").shape[:2])
        except StorageUnavailable:
            raise
        except DataError as error:
            trial.bad.append(str(error))
            continue
        trial.seconds.append(time.perf_counter() - start)
        trial.byte_counts.append(len(content))
        trial.formats.append(_format_of(content))
    return trial


def _format_of(content: bytes) -> str:
    with require("PIL.Image", "images").open(io.BytesIO(content)) as image:
        return f"{image.format} {image.mode}"


def _trial_facts(trial: _Trial) -> Facts:
    facts: Facts = {"bad": trial.bad}
    if trial.seconds:
        facts["median_bytes"] = statistics.median_low(trial.byte_counts)
        rate = len(trial.seconds) / sum(trial.seconds)
        facts["samples_per_second"] = round(float(f"{rate:.2g}"))
    if trial.sizes:
        facts["formats"] = dict(collections.Counter(trial.formats).most_common())
        facts["median_height"] = statistics.median_low(height for height, _ in trial.sizes)
        facts["median_width"] = statistics.median_low(width for _, width in trial.sizes)
    return facts


def _script_facts(data: Data, trial: _Trial, other_splits: dict[str, Place] | None = None) -> dict[str, str]:
    """No code where no sample could be read."""
    if not trial.seconds:
        return NO_SCRIPT
    options = [f"{name}={value!r}" for name, value in data.options.items()]
    sample_bytes = max(trial.byte_counts)
    if trial.sizes:
        transform, sample_bytes = transform_to_one_size(trial.sizes)
        options.append(f"transform={transform}")
    others = tuple(_statement_for(split, path) for split, path in (other_splits or {}).items())
    dataset = call(_SOURCE_NAMES[data.kind], repr(str(data.path)), *options)
    return Script(dataset, sample_bytes, has_bad_samples=bool(trial.bad), other_datasets=others).facts()


def _statement_for(split: str, path: Place) -> str:
    variable = re.sub(r"\W+", "_", split.lower(), flags=re.ASCII) + "_dataset"
    if variable[0].isdigit():
        variable = f"_{variable}"
    dataset = call("images.Folder", repr(str(path)), "classes=dataset.classes", "transform=dataset.transform")
    return f"{variable} = {dataset}"


def transform_to_one_size(sizes: list[tuple[int, int]]) -> tuple[str, int]:
    """Its code, and the bytes of its result. Even images that all look alike get one: few were looked at."""
    if len(set(sizes)) == 1:
        height, width = sizes[0]
        return call("augment.Resize", f"({height}, {width})"), 3 * height * width
    steps = ", ".join(call(f"augment.{step}", str(_USUAL_SIDE)) for step in ("Resize", "CenterCrop"))
    return call("augment.Compose", f"[{steps}]"), 3 * _USUAL_SIDE**2
