"""Where in a batch its images lie, and the targets that belong to each tensor of them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchwell.augment.targets.targets import KEYS
from batchwell.base.errors import warn

Key = str | int
Path = tuple[Any, ...]
"""The keys and positions that lead from a batch to one of its parts."""
_MASK_KEYS = ("mask", "masks")
_NAME_THEM = "Name masks with Batched(..., mask=key), or pass mask=[] if there are none."


@dataclass(slots=True)
class Belongings:
    """The targets of one tensor of images."""

    stacks: list[tuple[Path, int | None]] = field(default_factory=list)
    """Tensors of masks, each with its axis of planes if it has one."""
    columns: dict[str, Path] = field(default_factory=dict)
    """By their name as a pipeline's keyword: lists or tensors with an entry for each image."""
    dicts: list[Path] = field(default_factory=list)
    """Lists with a dict of targets for each image."""

    def __bool__(self) -> bool:
        return bool(self.stacks or self.columns or self.dicts)


class BatchLayout:
    """`field` says where the images are, and `named` which parts are targets of which kind."""

    def __init__(
        self, batch: Any, field: Key | None, named: dict[str, list[Key]], channels_first: bool
    ) -> None:
        self._named = named
        self._channels_first = channels_first
        self._kinds = {_top_key(batch, key): kind for kind, keys in named.items() for key in keys}
        self._parts = dict(self._parts_of(batch, ()))
        pictures = [path for path, part in self._parts.items() if _is_pictures(part)]
        if field is not None:
            pictures = [path for path in pictures if path[0] == _top_key(batch, field)]
        unnamed = [path for path in pictures if self._kind_of(path) is None]
        self.images: dict[Path, Tensor] = {path: self._parts[path] for path in unnamed or pictures}

    @property
    def may_hold_targets(self) -> bool:
        """False for one tensor of images beside labels and the like."""
        others = {path: part for path, part in self._parts.items() if path not in self.images}
        is_named = any(self._kind_of(path) not in (None, "labels") for path in others)
        is_shaped = any(
            getattr(part, "ndim", 0) >= 3 or _is_dicts_of_targets(part) for part in others.values()
        )
        return is_named or is_shaped or len(self.images) > 1

    def belongings(self) -> dict[Path, Belongings]:
        """For each of `images`. It is asked only of batches whose pixels may move."""
        found = {path: Belongings() for path in self.images}
        for path, part in self._parts.items():
            if path not in self.images:
                self._assign(path, part, found)
        grey = [path for path, images in self.images.items() if self.channels_of(images) == 1]
        if len(grey) > 1 and "mask" not in self._named:
            warn(f"Batched takes {_both(grey)} for images, and moves each in its own way. {_NAME_THEM}")
        return found

    def channels_of(self, images: Tensor) -> int:
        """Of a tensor of images."""
        return images.shape[1 if self._channels_first else 3]

    def size_of(self, images: Tensor) -> tuple[int, int]:
        """Height and width."""
        if self._channels_first:
            return images.shape[2], images.shape[3]
        return images.shape[1], images.shape[2]

    def _parts_of(self, part: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        """All that is no container, and the containers that are targets."""
        is_list = isinstance(part, list | tuple)
        if _is_dicts_of_targets(part) or (is_list and self._kind_of(path) is not None):
            yield path, part
        elif isinstance(part, Mapping):
            for key, inner in part.items():
                yield from self._parts_of(inner, (*path, key))
        elif is_list:
            for position, inner in enumerate(part):
                yield from self._parts_of(inner, (*path, position))
        else:
            yield path, part

    def _kind_of(self, path: Path) -> str | None:
        """As it has been named, or else as its key says, unless other parts have been named for that kind."""
        if len(path) == 1 and path[0] in self._kinds:
            return self._kinds[path[0]]
        if not path or path[-1] not in KEYS:
            return None
        kind: str = path[-1]
        if ("mask" if kind in _MASK_KEYS else kind) in self._named:
            return None
        return kind

    def _assign(self, path: Path, part: Any, found: dict[Path, Belongings]) -> None:
        kind = self._kind_of(path)
        owners = self._nearest_images(path)
        is_list = isinstance(part, list | tuple)
        if _is_dicts_of_targets(part) and owners:
            if self._named.get("boxes") != []:
                found[_only(owners, path)].dicts.append(path)
        elif kind in ("boxes", "keypoints") or (kind in _MASK_KEYS and is_list and _holds_planes(part)):
            if owners and part is not None:
                found[_only(owners, path)].columns[str(kind)] = path
        elif kind == "labels":
            if len(owners) == 1:
                found[owners[0]].columns["labels"] = path
        elif isinstance(part, Tensor | np.ndarray) and (kind is not None or "mask" not in self._named):
            self._assign_stack(path, part, owners, found)

    def _assign_stack(self, path: Path, part: Any, owners: list[Path], found: dict[Path, Belongings]) -> None:
        """A tensor is a mask by its shape: a mask of attention, which has another, must stay as it is."""
        is_named = self._kind_of(path) is not None
        axes = {owner: self._plane_axes(part, self.images[owner]) for owner in owners}
        fitting = [owner for owner in owners if axes[owner]]
        if not fitting:
            problem = f"{_named(path)} has the shape {tuple(part.shape)}, which is not that of the images"
            if len(path) == 1 and path[0] in self._kinds:
                raise ValueError(f"{problem}, so it cannot be moved with them")
            if is_named and owners and part.ndim >= 3:
                warn(f"{problem}, so Batched leaves it as it is. {_NAME_THEM}")
            return
        axis = axes[fitting[0]][0]
        if axis is not None and part.shape[axis] == 3 and not is_named:  # it may be another view
            warn(f"Batched leaves {_named(path)} as it is, though it has the images' size. {_NAME_THEM}")
            return
        found[_only(fitting, path)].stacks.append((path, axis))

    def _plane_axes(self, part: Any, images: Tensor) -> list[int | None]:
        """The ways in which `part` can be read as a mask for each image, the likelier first."""
        shape, size = tuple(part.shape), self.size_of(images)
        if shape == (len(images), *size):
            return [None]
        if len(shape) != 4 or shape[0] != len(images):
            return []
        sizes = {1: shape[2:], 3: shape[1:3]}
        return [axis for axis in ((1, 3) if self._channels_first else (3, 1)) if sizes[axis] == size]

    def _nearest_images(self, path: Path) -> list[Path]:
        """Those in the innermost container of both `path` and pictures, unless `field` leaves them out."""
        pictures = [
            other
            for other, part in self._parts.items()
            if other in self.images or (other != path and _is_pictures(part) and self.channels_of(part) == 3)
        ]
        depths = {other: _shared_depth(other, path) for other in pictures}
        return [other for other in self.images if depths[other] == max(depths.values())]


def part_at(batch: Any, path: Path) -> Any:
    """What `path` leads to."""
    for key in path:
        batch = batch[key]
    return batch


def replaced(container: Any, path: Path, part: Any) -> Any:
    """A copy of `container` with `part` at `path`."""
    if not path:
        return part
    if isinstance(container, tuple):
        make = getattr(type(container), "_make", tuple)  # a named tuple keeps its type
        return make(replaced(list(container), path, part))
    result = copy.copy(container)
    result[path[0]] = replaced(container[path[0]], path[1:], part)
    return result


def _top_key(batch: Any, key: Key) -> Key:
    """With a negative position counted from the front. Raises if the batch has no such part."""
    batch[key]
    if isinstance(batch, list | tuple) and isinstance(key, int):
        return key % len(batch)
    return key


def _is_pictures(part: Any) -> bool:
    return isinstance(part, Tensor) and part.ndim == 4 and part.dtype == torch.uint8


def _is_dicts_of_targets(part: Any) -> bool:
    """As detection models take them. A list of views, each a dict with its own images, is not."""
    if not isinstance(part, list | tuple) or not part or not all(isinstance(each, Mapping) for each in part):
        return False
    has_targets = any(key in part[0] for key in KEYS if key != "labels")
    return has_targets and not any(map(_is_pictures, part[0].values()))


def _holds_planes(column: Any) -> bool:
    return all(getattr(each, "ndim", 0) >= 2 and not _is_pictures(each) for each in column)


def _only(owners: list[Path], path: Path) -> Path:
    if len(owners) > 1:
        raise ValueError(
            f"{_named(path)} cannot move with both {_both(owners)}, as each gets its own draws. Choose one "
            "with field=, or have each in a dict with its own targets."
        )
    return owners[0]


def _shared_depth(one: Path, other: Path) -> int:
    return max(depth for depth in range(len(one) + 1) if one[:depth] == other[:depth])


def _named(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def _both(paths: list[Path]) -> str:
    return f"{_named(paths[0])} and {_named(paths[1])}"
