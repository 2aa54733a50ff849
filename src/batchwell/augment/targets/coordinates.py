"""Boxes and keypoints through moves, with the arithmetic of torchvision's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from batchwell.augment.plan import Crop, Matrix, Mirror, Pad, Scale, Size, UpsideDown, Warp
from batchwell.augment.targets.moves import KeypointPairs, Move
from batchwell.images.orientation import Orientation

Numbers = npt.NDArray[np.float64]
_NUDGE = 1e-6  # moves a point on a pixel's corner into that pixel, where it stays in a flip
_LEAST_SIDE = 1 - 1e-6  # one pixel, less what rounding may have taken


class PointMap(NamedTuple):
    """Where the points of one picture lie in the next."""

    matrix: Matrix
    """(a, b, c, d, e, f): (x, y) goes to (a x + b y + c, d x + e y + f). The picture's corner is (0, 0)."""
    new_size: Size
    keypoint_pairs: KeypointPairs = ()
    is_flip: bool = False

    @classmethod
    def of(cls, move: Move) -> PointMap:
        """For one of a step's operations."""
        kind = type(move.operation)
        matrix = _MATRICES[kind](move.operation, *move.size)
        return cls(matrix, move.new_size, move.rules.keypoint_pairs, kind in (Mirror, UpsideDown))

    @classmethod
    def turning(cls, orientation: Orientation, upright_size: Size) -> PointMap:
        """From a picture as it is stored to the upright one."""
        height, width = orientation.turned(upright_size)
        across = orientation.column_step, 0, width * (orientation.column_step < 0)
        down = 0, orientation.row_step, height * (orientation.row_step < 0)
        if orientation.transposed:
            return cls(down + across, upright_size, is_flip=True)
        return cls(across + down, upright_size, is_flip=True)

    def points(self, points: Numbers) -> Numbers:
        """For an array whose last axis is x and y."""
        a, b, c, d, e, f = self.matrix
        return points @ np.array([[a, d], [b, e]], np.float64) + (c, f)


def moved_boxes(boxes: Numbers, size: Size, maps: Sequence[PointMap]) -> tuple[Numbers, npt.NDArray[Any]]:
    """Each box round its moved corners, clipped after every map, and whether a pixel of it is left."""
    boxes = _clipped(boxes, size)
    is_left = np.ones(len(boxes), bool)
    for point_map in maps:
        is_left &= _shorter_sides(boxes) > 0  # a rotation would give a line an area again
        corners = point_map.points(boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]])
        boxes = _clipped(np.concatenate([corners.min(1), corners.max(1)], axis=1), point_map.new_size)
    return boxes, is_left & (_shorter_sides(boxes) >= _LEAST_SIDE)


def moved_keypoints(keypoints: Numbers, maps: Sequence[PointMap]) -> Numbers:
    """The last axis is x, y and perhaps a visibility, which becomes 0 when the point leaves the picture."""
    keypoints = keypoints.copy()
    places = keypoints[..., :2] + _NUDGE  # where they truly are, which decides what is visible
    for point_map in maps:
        places = point_map.points(places)
        if point_map.is_flip:
            # As in torchvision, a flip takes a keypoint for a pixel's index: x becomes width - 1 - x.
            keypoints[..., :2] = point_map.points(keypoints[..., :2] + 0.5) - 0.5
            order = _swapped_order(keypoints, point_map.keypoint_pairs)
            keypoints, places = keypoints[..., order, :], places[..., order, :]
        else:
            keypoints[..., :2] = point_map.points(keypoints[..., :2])
        hide_outside(keypoints, places, point_map.new_size)
    return np.ascontiguousarray(keypoints)


def hide_outside(keypoints: Numbers, places: Numbers, size: Size) -> None:
    """Sets the visibility, if they have one, to 0 for those whose place is outside a picture of `size`."""
    is_inside = ((places >= 0) & (places < size[::-1])).all(-1)
    keypoints[~is_inside, 2:] = 0


def _swapped_order(keypoints: Numbers, pairs: KeypointPairs) -> list[int]:
    partners = dict(pairs) | {other: one for one, other in pairs}
    count = keypoints.shape[-2]
    if not keypoints.size:  # which may have any shape
        return list(range(count))
    return [partners.get(position, position) for position in range(count)]


def _clipped(boxes: Numbers, size: Size) -> Numbers:
    height, width = size
    return np.minimum(np.maximum(boxes, 0), (width, height, width, height))


def _shorter_sides(boxes: Numbers) -> Numbers:
    return np.minimum(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1])


def _padding(pad: Pad, height: int, width: int) -> Matrix:
    if pad.mode in ("reflect", "symmetric"):
        raise ValueError("padding that mirrors the image would show objects without boxes or keypoints")
    return 1, 0, pad.left, 0, 1, pad.top


def _inverse(matrix: Matrix) -> Matrix:
    a, b, c, d, e, f = matrix
    area = a * e - b * d
    return e / area, -b / area, (b * f - e * c) / area, -d / area, a / area, (d * c - a * f) / area


_MATRICES: dict[type, Callable[[Any, int, int], Matrix]] = {
    Crop: lambda crop, height, width: (1, 0, -crop.box.left, 0, 1, -crop.box.top),
    Pad: _padding,
    Scale: lambda scale, height, width: (scale.size[1] / width, 0, 0, 0, scale.size[0] / height, 0),
    Mirror: lambda mirror, height, width: (-1, 0, width, 0, 1, 0),
    UpsideDown: lambda flip, height, width: (1, 0, 0, 0, -1, height),
    Warp: lambda warp, height, width: _inverse(warp.matrix),
}
