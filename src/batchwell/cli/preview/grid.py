"""Lays out captioned pictures in a grid."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from batchwell.cli.preview.views import MAX_VIEWS, View
from batchwell.libraries.extras import require

_SMALLEST, _LARGEST = 112, 256  # the longer side of the largest picture, as drawn
_GAP, _VIEW_GAP, _CAPTION = 10, 2, 20
_DOT = 2  # the radius of a keypoint
_SHEET_SHAPE = 1.4  # width over height, roughly


@dataclass(frozen=True, slots=True)
class Cell:
    """One sample as it is drawn."""

    views: list[View]
    """Drawn side by side."""
    caption: str


def draw_grid(cells: list[Cell]) -> Any:
    """A PIL image of all cells, row by row."""
    strips = [_strip(cell.views[:MAX_VIEWS]) for cell in cells]
    width = max(_SMALLEST, *(strip.width for strip in strips))
    height = max(strip.height for strip in strips)
    step_x, step_y = width + _GAP, height + _GAP
    if any(cell.caption for cell in cells):
        step_y += _CAPTION
    columns = round(math.sqrt(_SHEET_SHAPE * len(cells) * step_y / step_x))
    columns = min(max(columns, 1), len(cells))
    rows = math.ceil(len(cells) / columns)
    sheet = _pillow("Image").new("RGB", (columns * step_x + _GAP, rows * step_y + _GAP), "white")
    pen, font = _pillow("ImageDraw").Draw(sheet), _pillow("ImageFont").load_default(13)
    for number, (cell, strip) in enumerate(zip(cells, strips, strict=True)):
        row, column = divmod(number, columns)
        x, y = column * step_x + _GAP, row * step_y + _GAP
        sheet.paste(strip, (x, y))
        caption = _one_line(cell.caption)
        while pen.textlength(caption, font) > width:
            caption = caption[:-4] + "..."
        pen.text((x, y + height + 3), caption, "black", font)
    return sheet


def _strip(views: list[View]) -> Any:
    """The views side by side, all scaled by one factor so that small views look small."""
    factor = _scale_factor(max(max(view.pixels.shape[:2]) for view in views))
    images = [_marked(_scaled(view.pixels, factor), view, factor) for view in views]
    width = sum(image.width for image in images) + _VIEW_GAP * (len(images) - 1)
    height = max(image.height for image in images)
    strip, x = _pillow("Image").new("RGB", (width, height), "white"), 0
    for image in images:
        strip.paste(image, (x, 0))
        x += image.width + _VIEW_GAP
    return strip


def _scale_factor(longest_side: int) -> float:
    if longest_side < _SMALLEST:
        return math.ceil(_SMALLEST / longest_side)
    return min(1, _LARGEST / longest_side)


def _scaled(pixels: npt.NDArray[np.uint8], factor: float) -> Any:
    """Enlarging keeps the pixels sharp."""
    pillow = _pillow("Image")
    image = pillow.fromarray(np.ascontiguousarray(pixels))
    size = [max(1, round(side * factor)) for side in image.size]
    resampling = pillow.Resampling.NEAREST if factor >= 1 else pillow.Resampling.LANCZOS
    return image.resize(size, resampling)


def _marked(image: Any, view: View, factor: float) -> Any:
    """`image`, which is the view scaled by `factor`, with the view's boxes and keypoints drawn on it."""
    pen, font = _pillow("ImageDraw").Draw(image), _pillow("ImageFont").load_default(11)
    reach = 2 * max(image.size)  # what lies far outside would overflow Pillow's integers
    for outline in view.outlines:
        x0, y0, x1, y1 = np.clip(np.multiply(outline.corners, factor), -reach, reach).round().tolist()
        pen.rectangle((x0, y0, max(x1 - 1, x0), max(y1 - 1, y0)), outline=outline.colour, width=2)
        text = _one_line(outline.text)
        pen.text((x0 + 3, y0 + 2), text, outline.colour, font, stroke_width=1, stroke_fill="black")
    for x, y in np.clip(np.multiply(view.points, factor), -reach, reach).tolist():
        pen.ellipse((x - _DOT, y - _DOT, x + _DOT, y + _DOT), "yellow", "black")
    return image


def _one_line(caption: str) -> str:
    """Also without the lone surrogates of file names, which cannot be drawn."""
    drawable = caption[:200].encode(errors="replace").decode()
    return " ".join(drawable.split())


def _pillow(module: str) -> Any:
    """Loaded late, so that `--help` works without it."""
    return require(f"PIL.{module}", "images")
