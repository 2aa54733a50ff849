"""One image's targets: checked and laid on the upright image, moved, and given back as they came."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from batchwell.augment.plan import Size
from batchwell.augment.targets.coordinates import Numbers, PointMap, moved_boxes, moved_keypoints
from batchwell.augment.targets.masks import checked_fill, moved_planes
from batchwell.augment.targets.moves import Move, Rules, for_objects
from batchwell.images.pixels import Pixels

KEYS = ("mask", "masks", "boxes", "labels", "keypoints")
Rows = npt.NDArray[np.intp]


class Mask(NamedTuple):
    """A mask of any layout, as planes x height x width."""

    planes: Pixels
    plane_axis: int | None
    """Where the caller has the planes: first, last, or None for a mask with two axes."""

    def laid_out(self) -> Pixels:
        """With the caller's axes."""
        if self.plane_axis is None:
            return self.planes.squeeze(0)
        return np.ascontiguousarray(np.moveaxis(self.planes, 0, self.plane_axis))


@dataclass(frozen=True, slots=True)
class Targets:
    """The values are arrays here, whatever was `given`."""

    given: dict[str, Any]
    """The caller's keywords. The result has their keys and types."""
    size: Size
    masks: dict[str, Mask]
    boxes: Numbers | None
    keypoints: Numbers | None
    rows: Rows
    """Which of the given boxes are left."""

    @classmethod
    def none(cls, size: Size) -> Targets:
        """For an image whose moves alone are wanted."""
        return cls({}, size, {}, None, None, np.arange(0))

    @property
    def has_keypoints_per_box(self) -> bool:
        """Whether they are objects x points x coordinates, and go when their box does."""
        return self.boxes is not None and self.keypoints is not None and self.keypoints.ndim == 3

    def check(self, rules: Rules) -> None:
        """Raise ValueError if they cannot be followed."""
        if "mask" in self.masks:
            checked_fill(rules.mask_fill, self.masks["mask"].planes.dtype)
        if self.keypoints is not None and self.keypoints.size and rules.keypoint_pairs:
            last, count = max(map(max, rules.keypoint_pairs)), self.keypoints.shape[-2]
            if last >= count:
                raise ValueError(
                    f"keypoint_pairs names keypoint {last}, but they are numbered 0 to {count - 1}"
                )

    def moved(self, moves: Sequence[Move]) -> Targets:
        """After `moves`, without the objects that have vanished. It shares no array with this one."""
        targets = self._with_moved_coordinates(moves)
        masks = {}
        for key, mask in targets.masks.items():
            own = for_objects(moves) if key == "masks" else moves
            masks[key] = mask._replace(planes=moved_planes(mask.planes, own))
        return replace(targets, masks=masks, size=moves[-1].new_size if moves else self.size)

    def keeping(self, rows: Rows) -> Targets:
        """With these of its boxes, and all that belongs to them."""
        assert self.boxes is not None
        masks = dict(self.masks)
        if "masks" in masks:
            masks["masks"] = masks["masks"]._replace(planes=masks["masks"].planes[rows])
        keypoints = self.keypoints
        if keypoints is not None and self.has_keypoints_per_box:
            keypoints = keypoints[rows]
        return replace(self, masks=masks, boxes=self.boxes[rows], keypoints=keypoints, rows=self.rows[rows])

    def result(self, image: Any) -> dict[str, Any]:
        """What a pipeline returns."""
        result = {"image": image, **self.given}
        for key, mask in self.masks.items():
            result[key] = self._like(key, mask.laid_out())
        if self.keypoints is not None:
            result["keypoints"] = self._like("keypoints", self._floats_like("keypoints", self.keypoints))
        if self.boxes is not None:
            result["boxes"] = self._like("boxes", self._floats_like("boxes", self.boxes))
            if result.get("labels") is not None:
                result["labels"] = _chosen(result["labels"], self.rows)
        return result

    def _with_moved_coordinates(self, moves: Sequence[Move]) -> Targets:
        if self.boxes is None and self.keypoints is None:
            return self
        targets, maps = self, [PointMap.of(move) for move in moves]
        if self.keypoints is not None:
            targets = replace(targets, keypoints=moved_keypoints(self.keypoints, maps))
        if self.boxes is not None:
            boxes, is_left = moved_boxes(self.boxes, self.size, maps)
            targets = replace(targets, boxes=boxes).keeping(np.flatnonzero(is_left))
        return targets

    def _floats_like(self, key: str, values: Numbers) -> Pixels:
        """float32, unless they came as an array or a tensor of float64."""
        if str(getattr(self.given[key], "dtype", "")).endswith("float64"):
            return values
        return values.astype(np.float32)

    def _like(self, key: str, values: Pixels) -> Any:
        given = self.given[key]
        if not isinstance(given, torch.Tensor):
            return values
        tensor = torch.from_numpy(values).to(given.device)
        tv_tensors = sys.modules.get("torchvision.tv_tensors")
        if tv_tensors is None or not isinstance(given, tv_tensors.TVTensor):
            return tensor
        if hasattr(given, "canvas_size"):
            return tv_tensors.wrap(tensor, like=given, canvas_size=self.size)
        return tv_tensors.wrap(tensor, like=given)


def _chosen(labels: Any, rows: Rows) -> Any:
    if isinstance(labels, Mapping):
        return {name: _chosen(column, rows) for name, column in labels.items()}
    if isinstance(labels, torch.Tensor):
        return labels[torch.from_numpy(rows)]
    if isinstance(labels, np.ndarray):
        return labels[rows]
    chosen = [labels[row] for row in rows.tolist()]
    if isinstance(labels, tuple):
        return tuple(chosen)
    return chosen
