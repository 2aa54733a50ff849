"""A sample's pictures, each with its masks laid over it and with its boxes and keypoints."""

from __future__ import annotations

import colorsys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from batchwell.cli.preview.cells import as_rgb, is_image
from batchwell.cli.preview.pipeline import Normalization
from batchwell.cli.preview.samples import Leaf, names_a_mask

Colour = tuple[int, int, int]
MAX_VIEWS = 16
"""Of one sample; further ones are not drawn."""
_IGNORED = (255, -1, -100)  # the values that losses are usually told to pass over
_MOST_CLASSES = 64  # in one mask; a grey picture has more levels than that
_GOLDEN_RATIO = 0.618034  # steps of it round the colour wheel keep neighbouring numbers far apart


class Outline(NamedTuple):
    """A box, as it is drawn."""

    corners: list[float]
    """x0, y0, x1, y1"""
    text: str
    colour: Colour


@dataclass(slots=True)
class View:
    """One picture. Boxes and keypoints are drawn only once it has been scaled, so that they stay sharp."""

    pixels: npt.NDArray[np.uint8]
    """RGB"""
    remark: str = ""
    """That of `as_rgb`."""
    outlines: list[Outline] = field(default_factory=list)
    points: list[list[float]] = field(default_factory=list)


def views_of(leaves: list[Leaf], normalization: Normalization | None, classes: list[Any]) -> list[View]:
    """A target goes with the last picture before it, or with the first picture if none is."""
    views: list[View] = []
    targets: list[list[Leaf]] = [[]]
    for leaf in _with_frames_apart(leaves):
        if _is_target(leaf, views) or not is_image(leaf.value):
            targets[-1].append(leaf)
            continue
        if views:
            targets.append([])
        views.append(View(*as_rgb(leaf.value, normalization)))
    for view, own in zip(views, targets, strict=False):
        _add_targets(view, own, classes)
    if not views:  # masks alone are better shown than refused
        return [View(*as_rgb(leaf.value, None)) for leaf in leaves if is_image(leaf.value)]
    return views


def colour_of(number: int) -> Colour:
    """For a class or an object."""
    if number in _IGNORED:
        return 255, 255, 255
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.9, 1))
    return red, green, blue


def _with_frames_apart(leaves: list[Leaf]) -> Iterator[Leaf]:
    """A clip, or a window of rows, is several pictures."""
    for leaf in leaves:
        is_stack = isinstance(leaf.value, np.ndarray) and leaf.value.ndim == 4
        if is_stack and not names_a_mask(leaf.key):
            yield from (Leaf(leaf.key, frame) for frame in leaf.value[:MAX_VIEWS])
        else:
            yield leaf


def _is_target(leaf: Leaf, views: list[View]) -> bool:
    if leaf.key in ("boxes", "keypoints"):
        return True
    if views:
        return _classes_in(leaf, views[-1]) is not None
    return names_a_mask(leaf.key)


def _add_targets(view: View, leaves: list[Leaf], classes: list[Any]) -> None:
    labels = [leaf.value for leaf in leaves if leaf.key == "labels"]
    for leaf in leaves:
        if not isinstance(leaf.value, np.ndarray) or leaf.value.dtype.kind not in "buif":
            continue
        if leaf.key == "boxes" and leaf.value.shape[-1:] == (4,):
            view.outlines += _outlines(leaf.value.reshape(-1, 4), labels, classes)
        elif leaf.key == "keypoints" and leaf.value.shape[-1:] in ((2,), (3,)):
            points = leaf.value.reshape(-1, leaf.value.shape[-1])
            is_shown = np.isfinite(points).all(1) & (points[:, 2:] > 0).all(1)
            view.points += points[is_shown, :2].tolist()
        elif (numbers := _classes_in(leaf, view)) is not None:
            view.pixels = _tinted(view.pixels, numbers)


def _classes_in(leaf: Leaf, view: View) -> npt.NDArray[Any] | None:
    """A number for each of the view's pixels, if `leaf` is a mask for it."""
    mask, size = leaf.value, view.pixels.shape[:2]
    if not isinstance(mask, np.ndarray) or mask.dtype.kind not in "buif":
        return None
    is_named = names_a_mask(leaf.key)
    if mask.shape in (size, (1, *size), (*size, 1)):
        mask = mask.reshape(size)
        is_whole = bool((mask % 1 == 0).all())
        return mask if is_whole and (is_named or len(np.unique(mask)) <= _MOST_CLASSES) else None
    if not is_named or mask.shape[1:] != size:
        return None
    numbers = np.zeros(size, np.intp)  # a plane for each object
    for number, plane in enumerate(mask, 1):
        numbers[plane > 0] = number
    return numbers


def _tinted(pixels: npt.NDArray[np.uint8], numbers: npt.NDArray[Any]) -> npt.NDArray[np.uint8]:
    """Half way to the colour of each pixel's number. 0 is the background, and stays as it is."""
    present, places = np.unique(numbers, return_inverse=True)
    colours = np.array([colour_of(int(number)) for number in present])[places.reshape(numbers.shape)]
    return np.where(numbers[..., None] == 0, pixels, (pixels + colours) // 2).astype(np.uint8)


def _outlines(boxes: npt.NDArray[Any], labels: list[Any], classes: list[Any]) -> list[Outline]:
    names = np.ravel(labels[0]).tolist() if len(labels) == 1 else []
    if len(names) != len(boxes):
        names = [""] * len(boxes)
    outlines = []
    for number, (corners, name) in enumerate(zip(boxes.tolist(), names, strict=True), 1):
        x0, y0, x1, y1 = corners
        if not (np.isfinite(corners).all() and x0 < x1 and y0 < y1):  # as the rows that pad a batch are
            continue
        colour = colour_of(name if type(name) is int else number)
        if type(name) is int and 0 <= name < len(classes):
            name = classes[name]
        outlines.append(Outline(corners, str(name), colour))
    return outlines
