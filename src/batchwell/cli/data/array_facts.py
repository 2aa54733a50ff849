"""What `inspect` says about .npy files, or files of raw tokens."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import batchwell
from batchwell.arrays.npy import header_of
from batchwell.cli.data.kinds import Data, Kind
from batchwell.cli.data.script import Script, call, closing_lines
from batchwell.storage import contents
from batchwell.storage.file_version import FileVersion

Facts = dict[str, Any]

_USUAL_LENGTH = 1025
_LOOKED_AT_BYTES = 1 << 20
_LARGEST_VOCABULARY = 1 << 21
_FEWEST_TOKENS = 1 << 24  # an .npy file of fewer integers more likely holds labels


def describe(data: Data) -> Facts:
    """JSON-able facts, with the code that loads the data."""
    facts = {"kind": data.kind.value, "path": str(data.path), "files": len(data.files)}
    if data.kind is Kind.TOKENS:
        return facts | _token_facts(data)
    return facts | _row_facts(data)


def render(facts: Facts) -> str:
    """The text for what `describe` gave."""
    lines = [f"{facts['path']}: {facts['kind']}, files: {facts['files']:,}"]
    if "tokens" in facts:
        lines.append(f"  tokens  {facts['tokens']:,} of {facts['dtype']}")
        lines.append("  values  {:,} to {:,}, in the first window".format(*facts["value_range"]))
    else:
        shape = "x".join(map(str, facts["row_shape"])) or "one value"
        lines.append(f"  rows    {facts['samples']:,}, each {shape} of {facts['dtype']}")
    return "\n".join(lines + closing_lines(facts["notes"], facts["script"]))


def token_options(data: Data) -> dict[str, Any]:
    """Those of `arrays.Tokens`. The type is the user's, or else a guess from the first file."""
    offset = data.options.get("offset", 0)
    start = contents.read(data.files[0], offset, _LOOKED_AT_BYTES)
    # Two tokens of 16 bits, read as one of 32, nearly always make a number beyond any vocabulary.
    is_wide = len(start) % 4 == 0 and np.frombuffer(start, "<u4").max(initial=0) < _LARGEST_VOCABULARY
    return {"dtype": "uint32" if is_wide else "uint16", **data.options}


def _token_facts(data: Data) -> Facts:
    options = token_options(data)
    notes = []
    if "dtype" not in data.options:
        notes.append(
            f"A raw file does not tell its type. {options['dtype']} is a guess: --dtype corrects it."
        )
    count = len(batchwell.arrays.Tokens(data.files, 1, **options))
    length = min(_USUAL_LENGTH, max(count // len(data.files), 1))
    windows = batchwell.arrays.Tokens(data.files, length, **options)
    arguments = [
        repr(data.paths),
        f"length={length}",
        *(f"{name}={each!r}" for name, each in options.items()),
    ]
    return {
        "samples": len(windows),
        "tokens": count,
        "dtype": options["dtype"],
        "value_range": [int(windows[0].min()), int(windows[0].max())],
        "notes": notes,
        **Script(call("arrays.Tokens", *arguments), 8 * length).facts(),
    }


def _row_facts(data: Data) -> Facts:
    rows = batchwell.arrays.Rows(data.files)
    dtype, (_, *row_shape), is_fortran, _ = header_of(FileVersion.of(data.files[0]))
    notes = []
    script = Script(
        call("arrays.Rows", repr(data.paths)),
        math.prod(row_shape) * dtype.itemsize,
        stacks=dtype.kind in "biufc" or (dtype.kind in "US" and not row_shape),
    )
    if is_fortran and row_shape:
        notes.append("It is in Fortran order, so each row is scattered over the file and slow to read.")
    if dtype.kind in "iu" and not row_shape:
        tokens = call("arrays.Tokens", repr(data.paths), f"length={_USUAL_LENGTH}")
        if len(rows) < _FEWEST_TOKENS:
            notes.append(f"If the integers are tokens, take windows of them: {tokens}")
        else:
            notes.append("So many integers are taken for tokens. For one in each sample, use arrays.Rows.")
            script = Script(tokens, 8 * _USUAL_LENGTH)
    return {
        "samples": len(rows),
        "row_shape": row_shape,
        "dtype": str(dtype),
        "notes": notes,
        **script.facts(),
    }
