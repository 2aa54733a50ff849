"""The code that loads an HDF5 file: guessed from its structure, and tried before it is printed."""

from __future__ import annotations

import dataclasses
import itertools
import math
import posixpath
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import default_collate

import batchwell
from batchwell import BatchwellWarning, DataError
from batchwell.base.source import Source
from batchwell.cli.data.script import MOST_BATCH_BYTES, Script, call
from batchwell.cli.isolation import Mishap, isolated
from batchwell.lists.names import is_image
from batchwell.storage.url import Url
from batchwell.workers.processes.settling import use_one_thread

Facts = dict[str, Any]

_MANY_KEYS = 8  # members of one kind that make a group look like a keyed store
_MOST_TABLES_TRIED = 4
_TRIAL_SECONDS = 60
_WINDOW_US, _BINS = 50_000, 15
_EVENT_RUNS, _EVENTS_IN_A_RUN = 16, 1 << 16
_VARIABLE_LENGTH = "object"
# The groups in which PyTables keeps its indexes, and MATLAB the parts of cells and objects.
_BOOKKEEPING = re.compile(r"(^|/)(_i_[^/]+|#refs#|#subsystem#)/")
_MATLAB_AXIS_NOTE = (
    "Samples are taken along MATLAB's first dimension. For height x width x channels x N, pass --axis 0."
)


@dataclass(frozen=True, slots=True)
class Choice:
    """The likeliest way to load a file that works."""

    code: dict[str, str]
    """As `Script.facts` gives it."""
    read_by_rows: list[Facts]
    notes: list[str]
    samples: int = 0


@dataclass(frozen=True, slots=True)
class _Guess:
    """A script that has not been tried."""

    script: Script
    length: int | None = None
    """The number of samples that `script.stacks` was judged by, where there could be others."""
    read_by_rows: list[Facts] = field(default_factory=list)
    notes: tuple[str, ...] = ()


def choose_script(facts: Facts) -> Choice:
    """`facts` are those of `describe_file`, with the `paths` of all files that are like it."""
    notes = []
    users_own = [each for each in facts["datasets"] if not _BOOKKEEPING.search(each["name"])]
    facts = facts | {"datasets": users_own}
    guesses = itertools.chain(_event_guesses(facts), _keyed_guesses(facts), _row_guesses(facts))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", BatchwellWarning)  # the text says what a small cache costs
        for guess in guesses:
            try:
                script, samples = _tried(guess, facts)
            except (DataError, ValueError, Mishap) as error:
                notes.append(f"{guess.script.dataset.partition('(')[0]} does not suit: {error}")
                continue
            notes += guess.notes
            if not script.stacks:
                notes.append("The samples differ in shape or do not fit in tensors, so a batch is a list.")
            return Choice(script.facts(), guess.read_by_rows, notes, samples)
    code = f"file = {call('hdf5.File', repr(facts['path']))}"
    notes.append("Nothing in it makes batches as it stands.")
    return Choice({"code": code, "script": f"import batchwell\n{code}"}, [], notes)


def _tried(guess: _Guess, facts: Facts) -> tuple[Script, int]:
    """Its script, with the collation that its first and last samples need, and its length. May raise."""
    if guess.script.sample_bytes > MOST_BATCH_BYTES:
        raise ValueError(f"one sample would take over {MOST_BATCH_BYTES >> 20} MiB")
    code = _with_whole_urls(guess.script.dataset, facts)
    dataset = eval(code, {"batchwell": batchwell})  # names from the file are in it as reprs
    if not len(dataset):
        raise ValueError("it would have no samples")
    ends_stack = isolated(_TRIAL_SECONDS, _ends_stack, dataset)  # a damaged file can crash or hang HDF5
    all_were_seen = guess.length in (None, len(dataset))
    stacks = guess.script.stacks and ends_stack and all_were_seen
    return dataclasses.replace(guess.script, stacks=stacks), len(dataset)


def _with_whole_urls(code: str, facts: Facts) -> str:
    """The code that is shown lacks their passwords and queries."""
    paths = facts["paths"] if isinstance(facts["paths"], list) else [facts["paths"]]
    for path in (facts["path"], *paths):
        if isinstance(path, Url):
            code = code.replace(repr(path), repr(path.address))
    return code


def _ends_stack(dataset: Source) -> bool:
    use_one_thread()  # a forked process would wait for ever for its parent's threads
    samples = [dataset[0], dataset[len(dataset) - 1]]
    try:
        default_collate(samples)
    except (TypeError, ValueError, RuntimeError, KeyError):
        return False
    return True


def _event_guesses(facts: Facts) -> Iterator[_Guess]:
    """Windows hold any number of events, so they stack only as voxel grids."""
    path = facts["path"]
    if not {each["name"] for each in facts["datasets"]} >= {f"events/{column}" for column in "xypt"}:
        return
    try:
        recording = batchwell.events.Recording(path)
        height, width = (_side_of_sensor(path, column) for column in "yx")
    except (DataError, ValueError, OverflowError):  # another layout, whose columns may still be rows
        return
    duration = min(_WINDOW_US, max((recording.end_us - recording.start_us) // 2, 1))
    grid = call("events.VoxelGrid", f"bins={_BINS}", f"height={height}", f"width={width}")
    dataset = call("events.Windows", repr(path), f"duration_us={duration:_}", f"transform={grid}")
    note = "The grid's height and width come from a sample of the events. Check them against the sensor."
    yield _Guess(Script(dataset, 4 * _BINS * height * width), notes=(note,))


def _side_of_sensor(path: str, column: str) -> int:
    with batchwell.hdf5.File(path) as file:
        values = file[f"events/{column}"]
        step = max(len(values) // _EVENT_RUNS, _EVENTS_IN_A_RUN)
        runs = (values[start : start + _EVENTS_IN_A_RUN] for start in range(0, len(values), step))
        return math.ceil(max(float(run.max()) for run in runs)) + 1


def _keyed_guesses(facts: Facts) -> Iterator[_Guess]:
    """For the first group whose many members are built alike, and hold most of the file's datasets."""
    for group, members in _members_of_groups(facts["datasets"]).items():
        outlines = Counter(
            tuple((name, len(each["shape"]), _kind_of_values(each)) for name, each in member.items())
            for member in members
        )
        outline, count = outlines.most_common(1)[0]
        if count >= max(_MANY_KEYS, 0.9 * len(members)) and 2 * count * len(outline) > len(facts["datasets"]):
            yield _keyed_guess(facts, group, members, are_alike=count == len(members))
            return


def _kind_of_values(dataset: Facts) -> str:
    """Opaque values are of one kind, whatever their length."""
    return "opaque" if dataset["dtype"].startswith("|V") else str(dataset["dtype"])


def _members_of_groups(datasets: list[Facts]) -> dict[str, list[dict[str, Facts]]]:
    """For each group its members, and for each member its datasets by their names below it."""
    groups: dict[str, dict[str, dict[str, Facts]]] = defaultdict(lambda: defaultdict(dict))
    for dataset in datasets:
        parts = dataset["name"].split("/")
        for depth, member in enumerate(parts):
            groups["/".join(parts[:depth])][member]["/".join(parts[depth + 1 :])] = dataset
    return {group: list(members.values()) for group, members in groups.items()}


def _keyed_guess(facts: Facts, group: str, members: list[dict[str, Facts]], are_alike: bool) -> _Guess:
    datasets = [dataset for member in members for dataset in member.values()]
    shapes = {tuple(tuple(dataset["shape"]) for dataset in member.values()) for member in members}
    arguments = [repr(facts["path"])]
    if group:
        arguments.append(f"group={group!r}")
    script = Script(
        call("hdf5.Keyed", *arguments),
        sample_bytes=max(sum(dataset["bytes"] for dataset in member.values()) for member in members),
        stacks=are_alike and len(shapes) == 1 and _have_fixed_length(datasets),
        has_bad_samples=bool(facts["problems"]) or not all(map(_is_readable, datasets)),
    )
    return _Guess(script, length=len(members))


def _row_guesses(facts: Facts) -> Iterator[_Guess]:
    """A table is the datasets of one group that have as many rows. That with the largest one comes first."""
    usable = [each for each in facts["datasets"] if _has_rows(each) and _is_readable(each)]
    if any(each["packed"] for each in usable):  # netCDF keeps each dimension as a dataset with no values
        usable = [each for each in usable if each["stored_bytes"]]
    tables = defaultdict(list)
    for dataset in sorted(usable, key=lambda each: -each["bytes"]):
        tables[posixpath.dirname(dataset["name"]), dataset["rows"]].append(dataset)
    for table in list(tables.values())[:_MOST_TABLES_TRIED]:
        if len(table) > 1:
            yield _row_guess(facts, table, [each["name"] for each in table])
        yield _row_guess(facts, table[:1], table[0]["name"])


def _row_guess(facts: Facts, datasets: list[Facts], fields: str | list[str]) -> _Guess:
    arguments = [repr(facts["paths"]), repr(fields)]
    if facts["axis"]:
        arguments.append(f"axis={facts['axis']}")
    if any(each["packed"] for each in datasets):
        arguments.append("decode_cf=True")
    row_bytes = sum(each["bytes"] // each["rows"] for each in datasets)
    script = Script(call("hdf5.Rows", *arguments), row_bytes, stacks=_have_fixed_length(datasets))
    if facts["axis"] == -1 and len(datasets[0]["shape"]) > 2:
        return _Guess(script, read_by_rows=datasets, notes=(_MATLAB_AXIS_NOTE,))
    return _Guess(script, read_by_rows=datasets)


def _has_rows(dataset: Facts) -> bool:
    """A dataset that is named like an image is one sample: its bytes, or its lines of pixels."""
    return bool(dataset["rows"]) and not is_image(dataset["name"])


def _have_fixed_length(datasets: list[Facts]) -> bool:
    return all(each["dtype"] != _VARIABLE_LENGTH for each in datasets)


def _is_readable(dataset: Facts) -> bool:
    return bool(dataset["read_path"] != "unreadable")
