"""Telling the training split from the others, among the files of one folder."""

from __future__ import annotations

import dataclasses
import os
import re

from batchwell.cli.data.kinds import Data
from batchwell.storage.paths import expand_paths

_SPLIT = re.compile(r"(?<![a-z])(train|val|valid|validation|test|dev)(?![a-z])")


def training_split(data: Data) -> tuple[Data, list[str]]:
    """The data that `inspect` describes, and notes on that choice."""
    parts = zip(*(path.lower().split("/") for path in data.files), strict=False)
    differing = {name for names in parts if len(set(names)) > 1 for name in names}
    splits = sorted({split for name in differing for split in _SPLIT.findall(name)})
    if len(splits) < 2:
        return data, []
    note = f"The files are of several splits: {', '.join(splits)}."
    has_named_files = any("train" in os.path.basename(path) for path in data.files)
    if not has_named_files or not data.path.is_dir():
        return data, [f"{note} Give a pattern for one of them."]
    folder, _, ending = str(data.paths).rpartition("*")
    pattern = f"{folder}*train*{ending}"
    return dataclasses.replace(data, files=expand_paths(pattern), paths=pattern), [f"{note} This is train."]
