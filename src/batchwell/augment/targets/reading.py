"""From the keywords that a pipeline is called with to `Targets`, with all checks on the way."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch

from batchwell.augment.targets.coordinates import Numbers, PointMap, moved_keypoints
from batchwell.augment.targets.targets import KEYS, Mask, Targets
from batchwell.images.masks import Frame, StoredMask, decoded_mask, pil_mask, turn_for_mask, undecided
from batchwell.images.orientation import UPRIGHT, Orientation
from batchwell.images.pillow_formats import Image
from batchwell.images.pixels import Pixels
from batchwell.storage.encoded import Encoded, as_encoded, is_encoded


def read_targets(given: dict[str, Any], frame: Frame, drawn_on: str | None) -> Targets:
    """Laid on the upright image. A value of None counts as no target."""
    unknown = [key for key in given if key not in KEYS]
    if unknown:
        raise TypeError(f"a pipeline takes image, {', '.join(KEYS)} and drawn_on, but not {unknown[0]!r}")
    for key in ("boxes", "keypoints"):
        _require_canvas(key, given.get(key), frame)
    boxes = _boxes(given.get("boxes"))
    keypoints = _keypoints(given.get("keypoints"))
    if boxes is not None:
        _require_one_per_box(given, len(boxes), keypoints)

    masks = {}
    for key in ("mask", "masks"):
        if given.get(key) is not None:
            stored, plane_axis = _stored_mask(key, given[key], frame)
            turn = turn_for_mask(stored, frame, drawn_on)
            planes = turn.upright(stored.values).transpose(2, 0, 1)
            masks[key] = Mask(planes, plane_axis)
            if stored.orientation == UPRIGHT:  # its size has told, and the same goes for the other targets
                drawn_on = "upright" if turn == UPRIGHT else "stored"

    turn = _turn_for_coordinates(frame, drawn_on, boxes, keypoints)
    if turn != UPRIGHT:
        boxes, keypoints = _turned(boxes, keypoints, PointMap.turning(turn, frame.size))
    rows = np.arange(0 if boxes is None else len(boxes))
    return Targets(given, frame.size, masks, boxes, keypoints, rows)


def _array(values: Any) -> Pixels:
    if isinstance(values, torch.Tensor):
        return values.detach().cpu().numpy()
    return np.asarray(values)


def _require_canvas(key: str, given: Any, frame: Frame) -> None:
    """torchvision's types say on an image of which size they were drawn."""
    canvas = tuple(getattr(given, "canvas_size", frame.size))
    if canvas not in (frame.size, frame.orientation.turned(frame.size)):
        raise ValueError(f"the {key} have canvas_size={canvas}, but {frame.name} has the size {frame.size}")


def _boxes(given: Any) -> Numbers | None:
    if given is None:
        return None
    layout = getattr(getattr(given, "format", None), "name", "XYXY")  # torchvision's BoundingBoxes say
    if layout != "XYXY":
        raise ValueError(f"boxes must be x0, y0, x1, y1, not {layout}; see convert_bounding_box_format")
    boxes = _array(given).astype(np.float64)
    if boxes.shape == (0,):
        return boxes.reshape(0, 4)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise ValueError(f"boxes must have a row of x0, y0, x1, y1 for each box, not the shape {boxes.shape}")
    is_sound = np.isfinite(boxes).all(1) & (boxes[:, :2] <= boxes[:, 2:]).all(1)
    if not is_sound.all():
        row = is_sound.argmin()
        raise ValueError(
            f"box {row} is {boxes[row].tolist()}, which is not x0, y0, x1, y1 with x0 <= x1 and y0 <= y1. "
            "COCO's boxes are x, y, width, height: add the first two to the last two."
        )
    if boxes.size and boxes.max() <= 1 and (boxes % 1).any():
        raise ValueError("boxes must be in pixels, but these lie between 0 and 1: multiply them by the size")
    return boxes


def _keypoints(given: Any) -> Numbers | None:
    if given is None:
        return None
    keypoints = _array(given).astype(np.float64)
    if keypoints.shape == (0,):
        return keypoints.reshape(0, 2)
    if keypoints.ndim not in (2, 3) or keypoints.shape[-1] not in (2, 3):
        raise ValueError(
            "keypoints must be points x 2 or objects x points x 2, or have a visibility as a third value, "
            f"not the shape {keypoints.shape}"
        )
    return keypoints


def _require_one_per_box(given: dict[str, Any], count: int, keypoints: Numbers | None) -> None:
    columns = {"labels": given.get("labels"), "masks": given.get("masks")}
    if isinstance(columns["labels"], Mapping):
        columns |= {f"labels[{name!r}]": column for name, column in columns.pop("labels").items()}  # type: ignore[union-attr]
    if keypoints is not None and keypoints.ndim == 3:
        columns["keypoints"] = keypoints
    for name, column in columns.items():
        if column is None:
            continue
        if isinstance(column, str) or not isinstance(column, Sized) or getattr(column, "ndim", 1) == 0:
            raise ValueError(f"{name} must have one entry for each of the {count} boxes, not be {column!r}")
        if len(column) != count:
            raise ValueError(f"there are {count} boxes, but {len(column)} {name}")


def _stored_mask(key: str, given: Any, frame: Frame) -> tuple[StoredMask, int | None]:
    """As height x width x planes, and where the caller has the planes."""
    if key == "masks":
        values = _array(given) if len(given) else np.empty((0, *frame.size), _array(given).dtype)
        if values.ndim != 3:
            raise ValueError(f"masks must be objects x height x width, not of the shape {values.shape}")
        return _with_planes_last(StoredMask("masks", values), 0)
    mask = _opened_mask(given)
    shape = mask.values.shape
    if len(shape) == 2:
        return _with_planes_last(mask, None)
    if len(shape) != 3:
        raise ValueError(f"a mask has height, width and perhaps one more axis, not the shape {shape}")
    sizes = {0: shape[1:], 2: shape[:2]}
    usual_first = (0, 2) if isinstance(given, torch.Tensor) else (2, 0)
    fitting = [axis for size in (frame.size, frame.size[::-1]) for axis in usual_first if sizes[axis] == size]
    return _with_planes_last(mask, [*fitting, *usual_first][0])


def _opened_mask(given: Any) -> StoredMask:
    if isinstance(given, Image.Image):
        return pil_mask(given)
    if not is_encoded(given):
        return StoredMask("the mask", _array(given))
    if not isinstance(given, Encoded):
        given = as_encoded(given)
        given.name = "the mask"
    return decoded_mask(given)


def _with_planes_last(mask: StoredMask, plane_axis: int | None) -> tuple[StoredMask, int | None]:
    if mask.values.dtype.kind not in "buif":
        raise TypeError(f"{mask.name} must hold numbers, not {mask.values.dtype}")
    if plane_axis is None:
        return mask._replace(values=mask.values[..., None]), None
    return mask._replace(values=np.moveaxis(mask.values, plane_axis, 2)), plane_axis


def _turn_for_coordinates(
    frame: Frame, drawn_on: str | None, boxes: Numbers | None, keypoints: Numbers | None
) -> Orientation:
    if drawn_on == "upright" or frame.orientation == UPRIGHT:
        return UPRIGHT
    for name, values in (("its boxes", boxes), ("its keypoints", keypoints)):
        if drawn_on is None and values is not None and values.size:
            raise undecided(frame, name)
    return frame.orientation


def _turned(
    boxes: Numbers | None, keypoints: Numbers | None, turn: PointMap
) -> tuple[Numbers | None, Numbers | None]:
    if boxes is not None:
        corners = turn.points(boxes.reshape(-1, 2, 2))
        boxes = np.sort(corners, axis=1).reshape(-1, 4)
    if keypoints is not None:
        keypoints = moved_keypoints(keypoints, [turn])
    return boxes, keypoints
