"""What `inspect` says about .npy files, or files of raw tokens."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np

import batchwell
from batchwell.arrays.npy import Header, header_of
from batchwell.cli.data.kinds import Data, Kind
from batchwell.cli.data.script import Script, call, closing_lines
from batchwell.storage import contents
from batchwell.storage.file_version import versions_of

Facts = dict[str, Any]

_USUAL_LENGTH = 1025
_MOST_FIELDS = 64
_LOOKED_AT_BYTES = 1 << 20
_LARGEST_VOCABULARY = 1 << 21
_LLM_C_TYPES, _LLM_C_HEADER = {20240520: "uint16", 20240801: "uint32"}, 1024  # by its magic number
_FEWEST_TOKENS = 1 << 24  # an .npy file of fewer integers more likely holds labels


def describe(data: Data) -> Facts:
    """JSON-able facts, with the code that loads the data."""
    facts = {"kind": data.kind.value, "path": data.name, "files": len(data.files)}
    if data.kind is Kind.TOKENS:
        return facts | _token_facts(data)
    headers = [header_of(file) for file in versions_of(data.files[:_MOST_FIELDS])]
    have_one_length = len({header.shape[:1] for header in headers}) == 1
    if have_one_length and len({(header.shape, header.dtype.name) for header in headers}) > 1:
        return facts | _field_facts(data, headers)
    return facts | _row_facts(data, headers[0])


def render(facts: Facts) -> str:
    """The text for what `describe` gave."""
    lines = [f"{facts['path']}: {facts['kind']}, files: {facts['files']:,}"]
    if "tokens" in facts:
        lines.append(f"  tokens  {facts['tokens']:,} of {facts['dtype']}")
        lines.append("  values  {:,} to {:,}, in the first window".format(*facts["value_range"]))
    elif "fields" in facts:
        lines += [f"  {name}: {facts['samples']:,} rows of {form}" for name, form in facts["fields"].items()]
    else:
        shape = "x".join(map(str, facts["row_shape"])) or "one value"
        lines.append(f"  rows    {facts['samples']:,}, each {shape} of {facts['dtype']}")
    return "\n".join(lines + closing_lines(facts["notes"], facts["script"]))


def token_options(data: Data) -> dict[str, Any]:
    """Those of `arrays.Tokens`: the user's, or else a guess from the first file."""
    head = contents.read(data.files[0], 0, 4)
    if dtype := _LLM_C_TYPES.get(int.from_bytes(head, "little")):
        return {"dtype": dtype, "offset": _LLM_C_HEADER, **data.options}
    start = contents.read(data.files[0], data.options.get("offset", 0), _LOOKED_AT_BYTES)
    # Two tokens, read as one of twice the width, nearly always make a number beyond any vocabulary.
    for dtype, width in (("int64", 8), ("uint32", 4)):
        if (
            len(start) % width == 0
            and np.frombuffer(start, f"<u{width}").max(initial=0) < _LARGEST_VOCABULARY
        ):
            return {"dtype": dtype, **data.options}
    return {"dtype": "uint16", **data.options}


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


def _field_facts(data: Data, headers: list[Header]) -> Facts:
    """Files of one length and different rows, such as x.npy and y.npy, are the fields of one dataset."""
    paths = {os.path.basename(path).removesuffix(".npy"): str(path) for path in data.files}
    forms = {name: f"{each.dtype} {each.shape[1:]}" for name, each in zip(paths, headers, strict=False)}
    sample_bytes = sum(math.prod(each.shape[1:]) * each.dtype.itemsize for each in headers)
    script = Script(call("arrays.Rows", repr(paths)), sample_bytes, stacks=all(map(_stacks, headers)))
    return {"samples": len(batchwell.arrays.Rows(paths)), "fields": forms, "notes": [], **script.facts()}


def _stacks(header: Header) -> bool:
    return header.dtype.kind in "biufc" or (header.dtype.kind in "US" and len(header.shape) == 1)


def _row_facts(data: Data, header: Header) -> Facts:
    rows = batchwell.arrays.Rows(data.files)
    dtype, (_, *row_shape), is_fortran, _ = header
    notes = []
    script = Script(
        call("arrays.Rows", repr(data.paths)),
        math.prod(row_shape) * dtype.itemsize,
        stacks=_stacks(header),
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
