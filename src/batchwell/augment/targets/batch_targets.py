"""The targets in a batch through the moves of their images. Each keeps the form that it had."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchwell.augment.plan import Size
from batchwell.augment.targets.batch_layout import Belongings
from batchwell.augment.targets.batch_paths import Path, part_at, replaced
from batchwell.augment.targets.moves import Move, for_objects
from batchwell.augment.targets.reading import read_targets
from batchwell.augment.targets.stacked_masks import moved_stack
from batchwell.augment.targets.targets import KEYS, Rows, Targets
from batchwell.images.masks import Frame

NO_LABEL = -1
Journeys = Sequence[Sequence[Move]]
"""The moves of each image."""


def with_moved_targets(batch: Any, found: Belongings, journeys: Journeys, size: Size, new_size: Size) -> Any:
    """A copy of `batch`, for images of `size` that have come to `new_size`."""
    for path, plane_axis, are_objects in found.stacks:
        own = [for_objects(moves) for moves in journeys] if are_objects else journeys
        batch = replaced(batch, path, _moved_masks(part_at(batch, path), plane_axis, own, new_size))
    for path in found.dicts:
        dicts = _one_for_each_image(batch, path, journeys)
        results = [_moved_dict(each, moves, size) for each, moves in zip(dicts, journeys, strict=True)]
        batch = replaced(batch, path, type(dicts)(results))
    paths = {key: path for key, path in found.columns.items() if key != "labels" or "boxes" in found.columns}
    columns = {key: _one_for_each_image(batch, path, journeys) for key, path in paths.items()}
    for key, column in _moved_columns(columns, journeys, size).items():
        batch = replaced(batch, paths[key], column)
    return batch


def _one_for_each_image(batch: Any, path: Path, journeys: Journeys) -> Any:
    column = part_at(batch, path)
    if len(column) != len(journeys):
        raise ValueError(
            f"the batch has {len(journeys)} images, but {len(column)} entries under {path[-1]!r}"
        )
    return column


def _moved_masks(masks: Any, plane_axis: int | None, journeys: Journeys, size: Size) -> Any:
    if isinstance(masks, np.ndarray):
        return _moved_masks(torch.tensor(masks.copy(), device="cpu"), plane_axis, journeys, size).numpy()
    masks = masks.as_subclass(Tensor)
    if plane_axis is None:
        return moved_stack(masks[:, None], journeys, size)[:, 0]
    return moved_stack(masks.movedim(plane_axis, 1), journeys, size).movedim(1, plane_axis).contiguous()


def _moved(given: dict[str, Any], moves: Sequence[Move], size: Size) -> Targets:
    targets = read_targets(given, Frame("its image", size), None)
    for rules in {move.rules for move in moves}:
        targets.check(rules)
    return targets.moved(moves)


def _moved_dict(given: Any, moves: Sequence[Move], size: Size) -> Any:
    result = _moved({key: given[key] for key in KEYS if key in given}, moves, size).result(None)
    del result["image"]
    return {**given, **result}


def _moved_columns(columns: dict[str, Any], journeys: Journeys, size: Size) -> dict[str, Any]:
    if not columns:
        return {}
    if getattr(columns.get("boxes"), "ndim", None) == 2:
        return _moved_single_boxes(columns, journeys, size)
    on_cpu = {key: column.cpu() if isinstance(column, Tensor) else column for key, column in columns.items()}
    results, rows = [], []
    for number, moves in enumerate(journeys):
        targets = _moved({key: column[number] for key, column in on_cpu.items()}, moves, size)
        results.append(targets.result(None))
        rows.append(targets.rows)
    return {key: _like(column, key, [each[key] for each in results], rows) for key, column in columns.items()}


def _moved_single_boxes(columns: dict[str, Any], journeys: Journeys, size: Size) -> dict[str, Any]:
    """Each image has one box, and one label."""
    single = [key for key in ("boxes", "labels") if hasattr(columns.get(key), "ndim")]
    results = _moved_columns(columns | {key: columns[key][:, None] for key in single}, journeys, size)
    return results | {key: results[key][:, 0] for key in single}


def _like(column: Any, key: str, entries: list[Any], rows: list[Rows]) -> Any:
    """A tensor keeps its shape: in the place of a box that has vanished are zeros, and `NO_LABEL`."""
    if isinstance(column, list | tuple):
        return type(column)(entries)
    first = torch.as_tensor(entries[0])
    result = first.new_zeros(column.shape)
    for padded, entry, kept in zip(result, entries, rows, strict=True):
        if len(entry) == len(padded):
            padded.copy_(torch.as_tensor(entry))
            continue
        if key == "labels":
            padded.fill_(_no_label(result.dtype))
        padded[torch.from_numpy(kept)] = torch.as_tensor(entry)
    if isinstance(column, np.ndarray):
        return result.numpy()
    return result.to(column.device)


def _no_label(dtype: torch.dtype) -> int:
    if not dtype.is_signed:
        raise TypeError(f"a box that has vanished gets the label {NO_LABEL}, which {dtype} cannot hold")
    return NO_LABEL
