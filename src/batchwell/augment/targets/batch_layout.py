"""Where in a batch its images lie, and the targets that belong to each tensor of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchwell.augment.targets.batch_paths import Key, Path, shared_depth, spelled, top_key
from batchwell.augment.targets.targets import KEYS
from batchwell.base.errors import warn

_MASK_KEYS = ("mask", "masks")
_KINDS_BY_AXES_AND_ROW = {(2, 4): "boxes", (3, 4): "boxes", (3, 2): "keypoints", (3, 3): "keypoints"}
_NAME_THEM = "Name masks with Batched(..., mask=key), or pass mask=[] if there are none."


class Stack(NamedTuple):
    """A tensor with a mask for each image."""

    path: Path
    plane_axis: int | None
    are_objects: bool
    """Whether each plane is one object's, as under a pipeline's `masks`."""


@dataclass(slots=True)
class Belongings:
    """The targets of one tensor of images."""

    stacks: list[Stack] = field(default_factory=list)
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
        self._kinds = {top_key(batch, key): kind for kind, keys in named.items() for key in keys}
        self._keys: dict[Path, Any] = {}
        self._parts = dict(self._parts_of(batch, ()))
        pictures = [path for path, part in self._parts.items() if _is_pictures(part)]
        if field is not None:
            pictures = [path for path in pictures if path[0] == top_key(batch, field)]
        unnamed = [path for path in pictures if self._kind_of(path) is None]
        self.images: dict[Path, Tensor] = {path: self._parts[path] for path in unnamed or pictures}

    @property
    def may_hold_targets(self) -> bool:
        """False for one tensor of images beside labels and the like."""
        others = [(path, part) for path, part in self._parts.items() if path not in self.images]
        is_named = any(self._kind_of(path) not in (None, "labels") for path, _ in others)
        is_large = any(getattr(part, "ndim", 0) >= 2 or isinstance(part, list | tuple) for _, part in others)
        return is_named or is_large or len(self.images) > 1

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
        """All that is no container, and the lists that have a target for each image."""
        is_list = isinstance(part, list | tuple)
        is_named_list = is_list and self._kind_of(path) is not None
        if is_named_list or _is_dicts_of_targets(part) or _is_list_of_planes(part):
            yield path, part
        elif isinstance(part, Mapping):
            for key, inner in part.items():
                self._keys[(*path, key)] = key
                yield from self._parts_of(inner, (*path, key))
        elif is_list:
            names = getattr(part, "_fields", range(len(part)))  # a named tuple's count as keys
            for position, inner in enumerate(part):
                self._keys[(*path, position)] = names[position]
                yield from self._parts_of(inner, (*path, position))
        else:
            yield path, part

    def _kind_of(self, path: Path) -> str | None:
        """As it has been named, or else as its key says, unless other parts have been named for that kind."""
        if len(path) == 1 and path[0] in self._kinds:
            return self._kinds[path[0]]
        kind: str | None = self._keys.get(path)
        if kind not in KEYS or ("mask" if kind in _MASK_KEYS else kind) in self._named:
            return None
        return kind

    def _assign(self, path: Path, part: Any, found: dict[Path, Belongings]) -> None:
        kind, owners = self._kind_of(path), self._nearest_images(path)
        if not owners or part is None:
            return
        is_dense = getattr(part, "ndim", 0) >= 3  # Hugging Face has masks under "labels"
        if _is_dicts_of_targets(part):
            if self._named.get("boxes") != []:
                found[_only(owners, path)].dicts.append(path)
        elif kind in ("boxes", "keypoints"):
            found[_only(owners, path)].columns[kind] = path
        elif (column_kind := self._kind_of_listed_masks(path, part, self.images[owners[0]])) is not None:
            found[_only(owners, path)].columns[column_kind] = path
        elif kind == "labels" and not is_dense:
            found[owners[0]].columns["labels"] = path
        elif (guess := self._guessed_kind(path, part, self.images[owners[0]])) is not None:
            warn(
                f"Batched leaves {spelled(path)} as it is. If it holds {guess}, pass {guess}=key, or else []."
            )
        elif isinstance(part, Tensor | np.ndarray) and (kind in _MASK_KEYS or "mask" not in self._named):
            self._assign_stack(path, part, owners, found)

    def _kind_of_listed_masks(self, path: Path, part: Any, images: Tensor) -> str | None:
        """The pipelines' keyword for each entry, if `part` is a list with masks for each image."""
        kind = self._kind_of(path)
        if _is_list_of_planes(part) and (kind in _MASK_KEYS or "mask" not in self._named):
            shapes = [tuple(plane.shape) for plane in part]
            return "mask" if shapes == [self.size_of(images)] * len(images) else None
        if kind in _MASK_KEYS and isinstance(part, list | tuple) and all(map(_has_three_axes, part)):
            return kind
        return None

    def _guessed_kind(self, path: Path, part: Any, images: Tensor) -> str | None:
        """What a part without a name may be, going by its shape. That is too little to move it."""
        shape = tuple(getattr(part, "shape", ()))
        if _is_list_of_planes(part):
            shape = len(part), *part[0].shape
        if (
            self._kind_of(path) is not None
            or shape[:1] != (len(images),)
            or shape[1:] == self.size_of(images)
        ):
            return None
        guess = _KINDS_BY_AXES_AND_ROW.get((len(shape), shape[-1]))
        if guess in self._named:
            return None
        return guess

    def _assign_stack(self, path: Path, part: Any, owners: list[Path], found: dict[Path, Belongings]) -> None:
        """A tensor is a mask by its shape: a mask of attention, which has another, must stay as it is."""
        is_named = self._kind_of(path) in _MASK_KEYS
        axes = {owner: self._plane_axes(part, self.images[owner]) for owner in owners}
        fitting = [owner for owner in owners if axes[owner]]
        if not fitting:
            problem = f"{spelled(path)} has the shape {tuple(part.shape)}, which is not that of the images"
            if len(path) == 1 and path[0] in self._kinds:
                raise ValueError(f"{problem}, so it cannot be moved with them")
            if (is_named and part.ndim >= 3) or self._is_scaled_mask(part, self.images[owners[0]]):
                warn(f"{problem}, so Batched leaves it as it is. {_NAME_THEM}")
            return
        axis = axes[fitting[0]][0]
        if axis is not None and part.shape[axis] == 3 and not is_named:  # it may be another view
            warn(f"Batched leaves {spelled(path)} as it is, though it has the images' size. {_NAME_THEM}")
            return
        are_objects = self._kind_of(path) == "masks" and axis is not None and part.shape[axis] > 1
        found[_only(fitting, path)].stacks.append(Stack(path, axis, are_objects))

    def _is_scaled_mask(self, part: Any, images: Tensor) -> bool:
        """Whether it has the images' proportions at another size, as heat maps have, and is no view."""
        height, width = self.size_of(images)
        if part.ndim not in (3, 4) or len(part) != len(images) or 3 in part.shape[1:]:
            return False
        sizes = part.shape[1:3], part.shape[-2:]
        return any(
            min(rows, columns) > 4 and abs(rows * width / height - columns) <= 1 for rows, columns in sizes
        )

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
        depths = {other: shared_depth(other, path) for other in pictures}
        return [other for other in self.images if depths[other] == max(depths.values())]


def _is_pictures(part: Any) -> bool:
    return isinstance(part, Tensor) and part.ndim == 4 and part.dtype == torch.uint8


def _is_dicts_of_targets(part: Any) -> bool:
    """As detection models take them. A list of views, each a dict with its own images, is not."""
    if not isinstance(part, list | tuple) or not part or not all(isinstance(each, Mapping) for each in part):
        return False
    has_targets = any(key in part[0] for key in KEYS if key != "labels")
    return has_targets and not any(map(_is_pictures, part[0].values()))


def _is_list_of_planes(part: Any) -> bool:
    is_filled_list = type(part) in (list, tuple) and len(part) > 0
    return is_filled_list and all(getattr(each, "ndim", 0) == 2 for each in part)


def _has_three_axes(part: Any) -> bool:
    return getattr(part, "ndim", 0) == 3


def _only(owners: list[Path], path: Path) -> Path:
    if len(owners) > 1:
        raise ValueError(
            f"{spelled(path)} cannot move with both {_both(owners)}, as each gets its own draws. Choose one "
            "with field=, or have each in a dict with its own targets."
        )
    return owners[0]


def _both(paths: list[Path]) -> str:
    return f"{spelled(paths[0])} and {spelled(paths[1])}"
